-- Moves parked messages that are due to the head of their queues.
-- KEYS: parked. Returns the seconds until the next is due (-1 for none), then the lists it added to.
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local due = redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', string.format('%.4f', now), 'LIMIT', 0, 500)
local reply = {'-1'}
for i = #due, 1, -1 do
  local split = string.find(due[i], '\n', 1, true)
  local key = string.sub(due[i], 1, split - 1)
  redis.call('ZREM', KEYS[1], due[i])
  put('RPUSH', key, string.sub(due[i], split + 1))
  reply[#reply + 1] = key
end
local next_due = redis.call('ZRANGE', KEYS[1], 0, 0, 'WITHSCORES')[2]
if next_due then reply[1] = string.format('%.4f', math.max(0, next_due - now)) end
return reply
