-- KEYS: lists. Returns, as JSON, each project's label and number of messages in each, in the order of their turns.
local found = {}
for i, list in ipairs(KEYS) do found[i] = waiting(list) end
return cjson.encode(found)
