-- Runs the commands in ARGV[5...], each given as its number of words and then the words.
-- A full server refuses only a script's first write, and never an UNLINK. So where the batch
-- takes memory (ARGV[4]), a write that changes nothing goes first, to be refused.
if ARGV[4] == '1' then redis.call('ZADD', KEYS[1], 'NX', 0, ARGV[1]) end
local call, args, at, last = redis.call, ARGV, 5, #ARGV
while at <= last do
  local stop = at + args[at]
  call(unpack(args, at + 1, stop))
  at = stop + 1
end
return 'done'
