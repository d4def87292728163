-- Moves parked messages into a canceller's claims. KEYS: claims, parked. ARGV: the entries.
-- Returns the position of each that was still there.
local taken = {}
for i, entry in ipairs(ARGV) do
  if redis.call('ZREM', KEYS[2], entry) == 1 then
    local split = string.find(entry, '\n', 1, true)
    redis.call('HSET', KEYS[1], i .. ' ' .. string.sub(entry, 1, split - 1), string.sub(entry, split + 1))
    taken[#taken + 1] = i - 1
  end
end
return taken
