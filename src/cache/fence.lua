-- Opens every script that writes a job's keys. KEYS[1] is the fence and ARGV[1] the run's epoch.
-- There is no shebang, since on a Cluster that would confine the script to one slot.
if not redis.call('ZSCORE', KEYS[1], ARGV[1]) then return nil end
