-- Makes the journal KEYS[1] if it is missing. Returns its last entry that is ARGV[1] ms old; or, if
-- none is yet, nothing and how many ms to wait. An entry of its own tells the server's time.
redis.call('XTRIM', KEYS[1], 'MAXLEN', '~', 1000000)
local now = tonumber(redis.call('XADD', KEYS[1], '*', 'mark', ''):match('%d+'))
local anchor = redis.call('XREVRANGE', KEYS[1], string.format('%.0f', now - ARGV[1]), '-', 'COUNT', 1)[1]
if anchor then return {anchor[1], 0} end
local first = redis.call('XRANGE', KEYS[1], '-', '+', 'COUNT', 1)[1][1]
return {false, tonumber(first:match('%d+')) + ARGV[1] - now}
