-- ARGV holds pairs of a key and a TTL in ms. Gives each key its TTL, if it has a shorter one.
for at = 1, #ARGV, 2 do
  local left = redis.call('PTTL', ARGV[at])
  if left >= 0 and left < tonumber(ARGV[at + 1]) then redis.call('PEXPIRE', ARGV[at], ARGV[at + 1]) end
end
return 1
