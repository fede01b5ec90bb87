-- Puts the staged collection ARGV[2] in place of the key ARGV[3], if the command ARGV[4] finds all
-- ARGV[5] of its members: it may have been evicted midway. ARGV[6] is the TTL in ms, or 0.
local staged, key = ARGV[2], ARGV[3]
if redis.call(ARGV[4], staged) ~= tonumber(ARGV[5]) then return 0 end
if ARGV[6] == '0' then redis.call('PERSIST', staged) else redis.call('PEXPIRE', staged, ARGV[6]) end
-- RENAME would free the old value on the main thread.
redis.call('UNLINK', key)
redis.call('RENAME', staged, key)
return 1
