-- Acks finished claims, then moves up to `limit` messages into this worker's claims.
-- KEYS: claims, tombstone, the queue's lists by priority. ARGV: first serial, limit, receipts to ack.
-- Returns the depth left, then each list's share of the messages, then the messages.
if redis.call('EXISTS', KEYS[2]) == 1 then return false end
for i = 3, #ARGV do redis.call('HDEL', KEYS[1], ARGV[i]) end
local serial, limit, lists = tonumber(ARGV[1]), tonumber(ARGV[2]), #KEYS - 2
local reply, taken = {0}, 0
for i = 1, lists do reply[i + 1] = 0 end
for i = 1, lists do
  local key = KEYS[i + 2]
  local depth = tonumber(redis.pcall('LLEN', key)) or 0  -- a key named like a queue may be anything
  local count = math.min(depth, limit - taken)
  if count > 0 then
    local messages, claims = redis.call('LRANGE', key, -count, -1), {}
    -- Trimming comes first: a server at its memory limit refuses a script that starts by growing.
    redis.call('LTRIM', key, 0, -count - 1)
    for j = count, 1, -1 do
      claims[#claims + 1] = string.format('%d %s', serial + taken, key)
      claims[#claims + 1] = messages[j]
      taken = taken + 1
      reply[lists + 1 + taken] = messages[j]
    end
    redis.call('HSET', KEYS[1], unpack(claims))
    reply[i + 1] = count
  end
  reply[1] = reply[1] + depth - count
end
return reply
