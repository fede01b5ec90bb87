-- Notes in the purge fence KEYS[1] that keys are being purged. ARGV[1] is how many keys the fence
-- keeps; then come pairs of a version and a key.
-- A missing fence needs no note: whoever makes the next one reads the log afterwards.
local lowest = redis.call('ZRANGE', KEYS[1], 0, 0, 'WITHSCORES')
if #lowest == 0 then return 1 end
local epoch, floor, kept = lowest[1], tonumber(lowest[2]), tonumber(ARGV[1])
for at = 2, #ARGV, 2 do
  if tonumber(ARGV[at]) > floor then
    -- A full server takes no note. Without the fence, every writer reads the log again.
    if type(redis.pcall('ZADD', KEYS[1], 'GT', ARGV[at], ARGV[at + 1])) == 'table' then
      return redis.call('UNLINK', KEYS[1])
    end
  end
end
-- Forgetting the oldest keys raises the floor: a writer that is behind it is refused.
if redis.call('ZCARD', KEYS[1]) > kept + 1 then
  local cut = redis.call('ZRANGE', KEYS[1], -kept - 1, -kept - 1, 'WITHSCORES')[2]
  redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', cut)
  redis.call('ZADD', KEYS[1], cut, epoch)
end
return 1
