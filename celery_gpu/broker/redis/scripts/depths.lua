-- KEYS: queues. ARGV: the suffixes of a queue's lists. Returns each queue's depth.
local depths = {}
for i, queue in ipairs(KEYS) do
  depths[i] = 0
  for _, suffix in ipairs(ARGV) do
    local length = redis.pcall('LLEN', queue .. suffix)  -- a key named like a lane may be anything
    if type(length) == 'number' then depths[i] = depths[i] + length end
  end
end
return depths
