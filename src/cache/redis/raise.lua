-- Replaces the fence KEYS[1] by one with the epoch ARGV[1].
-- After a first write, a script may write even to a full server, so this works there too.
redis.call('UNLINK', KEYS[1])
redis.call('ZADD', KEYS[1], 0, ARGV[1])
return 1
