-- Appends events to the stream KEYS[1], and publishes them on the channel of that name. ARGV[1]
-- is the stream's cap; then come pairs of a version and an event, in order.
-- An entry's id is its version, so an event that is there already is left out. Returns the id
-- that was last before.
local last = redis.call('XREVRANGE', KEYS[1], '+', '-', 'COUNT', 1)[1]
local top = last and string.match(last[1], '%d+') or '0'
-- After a first write, a script may write even to a full server.
redis.call('XTRIM', KEYS[1], 'MAXLEN', '~', ARGV[1])
for at = 2, #ARGV, 2 do
  if tonumber(ARGV[at]) > tonumber(top) then
    -- This goes first: if it is not allowed, the event must not count as delivered.
    redis.call('PUBLISH', KEYS[1], ARGV[at + 1])
    redis.call('XADD', KEYS[1], ARGV[at] .. '-0', 'event', ARGV[at + 1])
  end
end
return top
