-- KEYS: queues. ARGV: the suffixes of a queue's lists. Returns each queue's depth.
local depths, has_projects = {}, redis.call('EXISTS', COUNTS) == 1
for i, queue in ipairs(KEYS) do
  depths[i] = 0
  for _, suffix in ipairs(ARGV) do
    local list = queue .. suffix
    depths[i] = depths[i] + length_of(list) + (has_projects and redis.call('HGET', COUNTS, list) or 0)
  end
end
return depths
