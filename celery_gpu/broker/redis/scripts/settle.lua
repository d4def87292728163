-- Ends or changes claims. Each is done only if this worker still holds it, so sending it twice is harmless.
-- KEYS: claims, parked, dead letters, their index, the lists that messages were moved to.
-- ARGV: four for each claim: action, receipt, text (empty for the message as claimed), number.
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
for i = 1, #ARGV, 4 do
  local action, receipt, text, number = ARGV[i], ARGV[i + 1], ARGV[i + 2], ARGV[i + 3]
  local message = redis.call('HGET', KEYS[1], receipt)
  if message then
    redis.call('HDEL', KEYS[1], receipt)
    local key = string.match(receipt, '^%d+ (.*)$')
    if text == '' then text = message end
    local at = string.format('%.6f', now + number + i / 4e6)  -- a microsecond apart, to keep their order
    if action == 'release' then
      put('RPUSH', key, text)
    elseif action == 'keep' then
      redis.call('HSET', KEYS[1], receipt, text)
    elseif action == 'move' then
      local target, moved = string.match(text, '^([^\n]*)\n(.*)$')
      put('LPUSH', target, moved)
      redis.call('SADD', KEYS[5], target)
      redis.call('EXPIRE', KEYS[5], number)
    elseif action == 'park' then
      redis.call('ZADD', KEYS[2], at, key .. '\n' .. text)
    elseif action == 'bury' then
      local id, letter = string.match(text, '^([^\n]*)\n(.*)$')
      redis.call('HSET', KEYS[3], id, letter)
      redis.call('ZADD', KEYS[4], at, id)
    end
  end
end
