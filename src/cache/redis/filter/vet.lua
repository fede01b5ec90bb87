-- Deletes the filter KEYS[1] and its journal KEYS[2], unless KEYS[3] says that they were made on
-- the server process ARGV[1]. Returns whether there was a filter to delete.
if redis.call('GET', KEYS[3]) == ARGV[1] then return 0 end
redis.call('UNLINK', KEYS[2])
redis.call('SET', KEYS[3], ARGV[1])
local kind = redis.call('TYPE', KEYS[1]).ok
-- Before a job's first run, the key may be someone else's.
local is_ours = kind == 'string' and redis.call('GETRANGE', KEYS[1], 0, 3) == 'PHBF'
  or ARGV[2] == '1' and (kind == 'MBbloom--' or kind == 'bloomfltr')
return is_ours and redis.call('UNLINK', KEYS[1]) or 0
