-- On a Cluster, this opens every script that uses a fence. A primary that has gained the slot of a
-- lower number has its fences there now, whatever the caller knows of that.
for number = 0, below - 1 do
  if type(redis.pcall('EXISTS', own .. '{' .. number .. '}')) == 'number' then
    return redis.error_reply('TRYAGAIN this primary has gained a slot')
  end
end
