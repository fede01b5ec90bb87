-- Replaces the fence KEYS[1] by one with the epoch ARGV[1], scored with the number ARGV[2] of its
-- lease. It returns 0 if that of a later lease stands.
if #redis.call('ZRANGEBYSCORE', KEYS[1], '(' .. ARGV[2], '+inf') > 0 then return 0 end
-- After a first write, a script may write even to a full server, so this works there too.
redis.call('UNLINK', KEYS[1])
redis.call('ZADD', KEYS[1], ARGV[2], ARGV[1])
return 1
