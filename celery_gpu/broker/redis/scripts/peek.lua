-- Reads messages without their bodies, and changes nothing. It stops after a few megabytes, so that
-- no other client waits long for it.
-- ARGV: a task's id to look for, or nothing; then the first and last index to read in each of KEYS.
-- Returns the keys read, the messages and bytes read, then each message's key, distance from the head, and text.
local id, reply = ARGV[1], {0, 0, 0}
for i, key in ipairs(KEYS) do
  local length = redis.pcall('LLEN', key)  -- a key named like a lane may be anything
  if type(length) == 'number' and length > 0 then
    local first = tonumber(ARGV[2])
    local messages = redis.call('LRANGE', key, first, ARGV[3])
    if first < 0 then first = math.max(0, length + first) end
    reply[2] = reply[2] + #messages
    for j = #messages, 1, -1 do
      local text = messages[j]
      reply[3] = reply[3] + #text
      if id == '' or string.find(text, id, 1, true) then
        -- kombu writes the body first, in base64, which has no quotes.
        local body_end = string.sub(text, 1, 10) == '{"body": "' and string.find(text, '", "content-', 11, true)
        if body_end then text = '{"body": "' .. string.sub(text, body_end) end
        reply[#reply + 1] = i
        reply[#reply + 1] = length - first - j
        reply[#reply + 1] = text
      end
    end
  end
  reply[1] = i
  if reply[3] > 2e6 then break end
end
return reply
