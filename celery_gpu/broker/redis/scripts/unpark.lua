-- Moves parked messages that are due to the head of their queues. Where one with an ETA waits at the head
-- already, they go to the back, or the latest would always go first.
-- KEYS: parked. Returns the seconds until the next is due (-1 for none), then the lists it added to.
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local due = redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', string.format('%.4f', now), 'LIMIT', 0, 500)
local reply, to_head, overtakes = {'-1'}, {}, {}
for _, entry in ipairs(due) do
  local split = string.find(entry, '\n', 1, true)
  local key, message = string.sub(entry, 1, split - 1), string.sub(entry, split + 1)
  local own = list_of(key, project_of(message) or '')
  if overtakes[own] == nil then
    overtakes[own] = string.find(redis.call('LINDEX', own, -1) or '', '"eta": "', 1, true) ~= nil
  end
  redis.call('ZREM', KEYS[1], entry)
  if overtakes[own] then put('LPUSH', key, message) else to_head[#to_head + 1] = {key, message} end
  reply[#reply + 1] = key
end
for i = #to_head, 1, -1 do put('RPUSH', to_head[i][1], to_head[i][2]) end
local next_due = redis.call('ZRANGE', KEYS[1], 0, 0, 'WITHSCORES')[2]
if next_due then reply[1] = string.format('%.4f', math.max(0, next_due - now)) end
return reply
