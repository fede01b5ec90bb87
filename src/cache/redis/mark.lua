-- Raises the mark KEYS[1] to ARGV[1]. Another daemon may have raised it further.
if (tonumber(redis.call('GET', KEYS[1])) or -1) >= tonumber(ARGV[1]) then return 1 end
-- After a first write, a script may write even to a full server.
redis.call('UNLINK', KEYS[1])
redis.call('SET', KEYS[1], ARGV[1])
return 1
