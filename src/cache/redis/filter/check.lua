-- Returns 0 for each item that is surely no member, and 1 for the others. A missing filter denies none.
local has, answers = open(KEYS[1]), {}
for at, item in ipairs(ARGV) do answers[at] = has and has(item) or 1 end
return answers
