-- A dead letter without its message, which may be many megabytes of base64.
-- KEYS: dead letters. ARGV: its id.
local text = redis.call('HGET', KEYS[1], ARGV[1])
if not text then return false end
local _, start = string.find(text, '"message": "', 1, true)
if not start then return text end
return string.sub(text, 1, start) .. string.sub(text, (string.find(text, '"', start + 1, true)))
