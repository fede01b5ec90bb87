-- Opens every script that writes a job's keys. There is no shebang, since on a Cluster that would
-- confine the script to one slot.
-- KEYS[1] is the job's fence and ARGV[1] the run's epoch. KEYS[2] is the purge fence, ARGV[2] its
-- epoch as the writer read it, and ARGV[3] the version up to which the writer knows the purges.
if not redis.call('ZSCORE', KEYS[1], ARGV[1]) then return 'fallen' end
local floor = redis.call('ZSCORE', KEYS[2], ARGV[2])
if not floor or tonumber(floor) > tonumber(ARGV[3]) then return 'behind' end
local recent = redis.call('ZRANGEBYSCORE', KEYS[2], '(' .. ARGV[3], '+inf')
if #recent > 0 then
  local purged = {}
  for _, key in ipairs(recent) do purged[key] = true end
  -- A value that equals a purged key costs the writer one needless look at the log.
  for at = 4, #ARGV do
    if purged[ARGV[at]] then return 'behind' end
  end
end
