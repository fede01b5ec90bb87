-- Raises the stamp in the hash KEYS[1] to ARGV[4] or above, and returns it. A stamp below ARGV[3]
-- shows a loss that nobody has noted: it is returned as it is. Returns nothing if the job's fence
-- KEYS[2] lacks the epoch ARGV[2], or the hash is not that of the installation ARGV[1].
local id, stamp = unpack(redis.call('HMGET', KEYS[1], 'id', 'stamp'))
if (id and id ~= ARGV[1]) or not redis.call('ZSCORE', KEYS[2], ARGV[2]) then return false end
stamp = tonumber(stamp) or 0
if stamp >= tonumber(ARGV[3]) then
  stamp = math.max(stamp + 1, tonumber(ARGV[4]))
  -- After a first write, a script may write even to a full server.
  redis.call('HDEL', KEYS[1], 'stamp')
  redis.call('HSET', KEYS[1], 'id', ARGV[1], 'stamp', string.format('%.0f', stamp))
end
return stamp
