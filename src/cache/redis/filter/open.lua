-- preheat's Bloom filters, in either format. KEYS[1] is the filter, and ARGV holds the items.

-- Returns a function that tells whether the filter at `key` has an item, and one that adds an
-- item. Returns nothing if there is no filter.
local function open(key)
  local kind = redis.call('TYPE', key).ok
  if kind == 'MBbloom--' or kind == 'bloomfltr' then
    return function(item) return redis.call('BF.EXISTS', key, item) end,
           function(item) redis.call('BF.ADD', key, item) end
  end
  local header = kind == 'string' and redis.call('GETRANGE', key, 0, 31) or ''
  if #header < 32 or header:sub(1, 5) ~= 'PHBF\1' then return end
  local hashes, bits = header:byte(6), struct.unpack('>I4', header, 13)
  -- Calls `visit` with the offset of each of the item's bits, until that returns true.
  local function any(item, visit)
    local digest = redis.sha1hex(item)
    local bit, step = tonumber(digest:sub(1, 12), 16) % bits, tonumber(digest:sub(13, 24), 16) % bits
    for round = 1, hashes do
      if visit(256 + bit) then return true end
      bit, step = (bit + step) % bits, (step + round) % bits
    end
  end
  local function is_clear(offset) return redis.call('GETBIT', key, offset) == 0 end
  local function set(offset) redis.call('SETBIT', key, offset, 1) end
  return function(item) return any(item, is_clear) and 0 or 1 end,
         function(item)
           any(item, set)
           redis.call('BITFIELD', key, 'INCRBY', 'i64', 192, 1)
         end
end

