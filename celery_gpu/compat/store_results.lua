-- Stores and announces results, as Celery's Redis backend does one at a time.
-- KEYS: the results' keys. ARGV: their values, then the seconds they last (0 for ever).
-- Returns the positions of keys that exist, where it depends on the stored state.
local seconds, existing = ARGV[#ARGV], {}
for i, key in ipairs(KEYS) do
  local stored
  if seconds == '0' then
    stored = redis.call('SET', key, ARGV[i], 'NX')
  else
    stored = redis.call('SET', key, ARGV[i], 'NX', 'EX', seconds)
  end
  if stored then redis.call('PUBLISH', key, ARGV[i]) else existing[#existing + 1] = i - 1 end
end
return existing
