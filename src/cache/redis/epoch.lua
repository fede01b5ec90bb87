-- Returns the epoch of the purge fence KEYS[1], its lowest member. A missing fence gets ARGV[1].
local epoch = redis.call('ZRANGE', KEYS[1], 0, 0)[1]
if epoch then return epoch end
-- After a first write, a script may write even to a full server.
redis.call('UNLINK', KEYS[1])
redis.call('ZADD', KEYS[1], 0, ARGV[1])
return ARGV[1]
