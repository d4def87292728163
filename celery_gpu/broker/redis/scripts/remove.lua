-- Moves chosen messages into a canceller's claims, and leaves the others in their order.
-- KEYS: claims, a queue's list. ARGV: the project, the first and last index to look at, then each message's SHA-1.
-- Returns the SHA-1 of each that was still there.
local list, project, first = KEYS[2], ARGV[1], tonumber(ARGV[2])
local key, wanted, taken = list_of(list, project), {}, {}
local GONE = 'celery_gpu:gone'
for i = 4, #ARGV do wanted[ARGV[i]] = true end
redis.call('DEL', KEYS[1])  -- a removal first lets the script run at the memory limit
local messages = redis.call('LRANGE', key, first, ARGV[3])
for j = #messages, 1, -1 do
  local digest = redis.sha1hex(messages[j])
  if wanted[digest] then
    taken[#taken + 1] = digest
    redis.call('HSET', KEYS[1], string.format('%d %s', #taken, list), messages[j])
    redis.call('LSET', key, first + j - 1, GONE)
  end
end
if #taken > 0 then redis.call('LREM', key, #taken, GONE) end
if project ~= '' and #taken > 0 then redis.call('HINCRBY', COUNTS, list, -#taken) end
if length_of(key) == 0 then leave(list, project) end
if redis.call('EXISTS', list, beside(list, 'turns:')) == 0 then forget(list) end
return taken
