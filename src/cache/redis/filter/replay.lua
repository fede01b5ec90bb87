-- Adds to the new filter ARGV[4] some entries of the journal ARGV[5], after the entry ARGV[6]. If
-- there may be more, it returns the last one's id. Otherwise it puts the filter in place of the
-- key ARGV[7], with a TTL of ARGV[8] ms unless that is 0. The anchor ARGV[9] shows that it is the
-- same journal, and whole.
local staged, journal, key, most = ARGV[4], ARGV[5], ARGV[7], 200
local _, add = open(staged)
if not add then return 'evicted' end
if #redis.call('XRANGE', journal, ARGV[9], ARGV[9]) == 0 then return 'unanchored' end
redis.call('PEXPIRE', staged, 60000)
local entries = redis.call('XRANGE', journal, '(' .. ARGV[6], '+', 'COUNT', most)
for _, entry in ipairs(entries) do
  if entry[2][1] == 'item' then add(entry[2][2]) end
end
if #entries == most then return entries[most][1] end
if ARGV[8] == '0' then redis.call('PERSIST', staged) else redis.call('PEXPIRE', staged, ARGV[8]) end
-- RENAME would free the old filter on the main thread.
redis.call('UNLINK', key)
redis.call('RENAME', staged, key)
return 'done'
