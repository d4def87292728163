-- Adds one entry, with the id <attempt>-<position>, unless it is there already.
-- Returns the position that has to come next, or -1 if the attempt is over.
local attempt, position = tonumber(ARGV[1]), tonumber(ARGV[2])
local last = redis.call('XREVRANGE', KEYS[1], '+', '-', 'COUNT', 1)[1]
local wanted = 0
if last then
  local last_attempt, last_position = string.match(last[1], '(%d+)-(%d+)')
  if tonumber(last_attempt) > attempt then return -1 end
  if tonumber(last_attempt) == attempt then wanted = tonumber(last_position) + 1 end
end
if position ~= wanted then return wanted end
local id = ARGV[1] .. '-' .. ARGV[2]
if position == 0 then
  redis.call('XADD', KEYS[1], 'MAXLEN', 1, id, ARGV[3], ARGV[4])  -- drops earlier attempts
else
  redis.call('XADD', KEYS[1], id, ARGV[3], ARGV[4])
end
redis.call('PEXPIRE', KEYS[1], ARGV[5])
return position + 1
