-- Adds the items, and returns how many there were. Call it before their rows are committed.
-- The journal, in the filter's slot, carries them into a rebuild. Only preheat makes either key.
local journal = 'preheat:journal:' .. (KEYS[1]:find('{') and KEYS[1] or '{' .. KEYS[1] .. '}')
-- After a first write, a script may write even to a full server.
redis.call('XTRIM', journal, 'MAXLEN', '~', 1000000)
local _, add = open(KEYS[1])
for _, item in ipairs(ARGV) do
  redis.call('XADD', journal, 'NOMKSTREAM', '*', 'item', item)
  if add then add(item) end
end
return #ARGV
