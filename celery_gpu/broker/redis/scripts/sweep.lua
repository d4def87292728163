-- Takes over the claims of workers whose lease has run out, and drops old dead letters.
-- KEYS: leases, this worker's claims, dead letters, their index.
-- ARGV: prefix of claims, prefix of tombstones, first serial, seconds a tombstone lasts; then each of those
-- workers and the end of its lease, which is another if it has renewed meanwhile.
-- Returns a receipt and a message for each claim taken over.
local time = redis.call('TIME')
local now = string.format('%.4f', time[1] + time[2] / 1e6)
local serial, taken = tonumber(ARGV[3]), {}
for i = 5, #ARGV, 2 do
  local worker = ARGV[i]
  if redis.call('ZSCORE', KEYS[1], worker) == ARGV[i + 1] then
    redis.call('ZREM', KEYS[1], worker)
    redis.call('SET', ARGV[2] .. worker, ARGV[i + 1], 'EX', ARGV[4])  -- when its lease ended
    local receipts = redis.call('HKEYS', ARGV[1] .. worker)
    table.sort(receipts, function(a, b) return tonumber(a:match('^%d+')) < tonumber(b:match('^%d+')) end)
    for _, old in ipairs(receipts) do
      local receipt = string.format('%d%s', serial + #taken / 2, old:match('^%d+(.*)$'))
      local message = redis.call('HGET', ARGV[1] .. worker, old)
      redis.call('HSET', KEYS[2], receipt, message)
      taken[#taken + 1] = receipt
      taken[#taken + 1] = message
    end
    redis.call('DEL', ARGV[1] .. worker)
  end
end
for _, id in ipairs(redis.call('ZRANGEBYSCORE', KEYS[4], '-inf', now, 'LIMIT', 0, 1000)) do
  redis.call('HDEL', KEYS[3], id)
  redis.call('ZREM', KEYS[4], id)
end
return taken
