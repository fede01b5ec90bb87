-- Raises the stamp in the hash KEYS[1] to ARGV[2], unless that hash is of another installation
-- than ARGV[1], and the mark KEYS[2] to ARGV[3].
local id, stamp = unpack(redis.call('HMGET', KEYS[1], 'id', 'stamp'))
if (not id or id == ARGV[1]) and (tonumber(stamp) or 0) < tonumber(ARGV[2]) then
  redis.call('HSET', KEYS[1], 'id', ARGV[1], 'stamp', ARGV[2])
end
if (tonumber(redis.call('GET', KEYS[2])) or 0) < tonumber(ARGV[3]) then
  redis.call('SET', KEYS[2], ARGV[3])
end
return 1
