-- Puts the staged collection ARGV[4] in place of the key ARGV[5], if the command ARGV[6] finds all
-- ARGV[7] of its members: it may have been evicted midway. ARGV[8] is the TTL in ms, or 0.
local staged, key = ARGV[4], ARGV[5]
if redis.call(ARGV[6], staged) ~= tonumber(ARGV[7]) then return 'evicted' end
if ARGV[8] == '0' then redis.call('PERSIST', staged) else redis.call('PEXPIRE', staged, ARGV[8]) end
-- RENAME would free the old value on the main thread.
redis.call('UNLINK', key)
redis.call('RENAME', staged, key)
return 'done'
