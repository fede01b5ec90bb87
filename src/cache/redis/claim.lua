-- Marks the hash KEYS[1] as that of the installation ARGV[1]. Returns 1 and the stamp; or 0 and
-- the heartbeat of another installation, unless that is still ARGV[2], as it was some time ago.
-- ARGV[3] is the new heartbeat, or 'keep', or 'stop'.
local id, beat, stamp = unpack(redis.call('HMGET', KEYS[1], 'id', 'beat', 'stamp'))
if id ~= ARGV[1] then
  if id and beat and beat ~= ARGV[2] then return {0, beat} end
  -- After a first write, a script may write even to a full server.
  redis.call('UNLINK', KEYS[1])
  redis.call('HSET', KEYS[1], 'id', ARGV[1])
  stamp = false
end
if ARGV[3] ~= 'keep' then redis.call('HDEL', KEYS[1], 'beat') end
if ARGV[3] ~= 'keep' and ARGV[3] ~= 'stop' then redis.call('HSET', KEYS[1], 'beat', ARGV[3]) end
return {1, stamp or '0'}
