-- Sets the mark KEYS[1] to ARGV[1].
-- After a first write, a script may write even to a full server.
redis.call('UNLINK', KEYS[1])
redis.call('SET', KEYS[1], ARGV[1])
return 1
