-- Acks finished claims, then moves up to `limit` messages into this worker's claims.
-- KEYS: claims, tombstone, the queue's lists by priority.
-- ARGV: first serial, limit, the seconds to charge for each message, the project that goes first ('@' for
-- none), receipts to ack.
-- Returns the depth left; a list's number, a project (or nil) and a count for each run of messages; the messages.
if redis.call('EXISTS', KEYS[2]) == 1 then return false end
for i = 5, #ARGV do redis.call('HDEL', KEYS[1], ARGV[i]) end
local serial, left, estimate = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local runs = {}
local reply = {0, runs}

-- Returns how many it took, and how many are left.
local function take(i, project)
  local key = list_of(KEYS[i], project or '')
  local length = length_of(key)
  local count = math.min(length, left)
  if count > 0 then
    local messages, claims = redis.call('LRANGE', key, -count, -1), {}
    -- Trimming comes first: a server at its memory limit refuses a script that starts by growing.
    redis.call('LTRIM', key, 0, -count - 1)
    for j = count, 1, -1 do
      claims[#claims + 1] = string.format('%d %s', serial + #reply - 2, KEYS[i])
      claims[#claims + 1] = messages[j]
      reply[#reply + 1] = messages[j]
    end
    redis.call('HSET', KEYS[1], unpack(claims))
    runs[#runs + 1], runs[#runs + 2], runs[#runs + 3] = i - 3, project, count
    left = left - count
  end
  return count, length - count
end

-- The project that has used least gives all that it can, since its tasks are the likeliest to share a batch.
local function take_in_turn(i)
  local list = KEYS[i]
  local turns, idle = beside(list, 'turns:'), beside(list, 'idle:')
  if length_of(list) > 0 then join(list, '') end
  local level, first = score(idle, LEVEL) or 0, score(turns, ARGV[4]) and ARGV[4]
  while left > 0 do
    local project, used = unpack(redis.call('ZRANGE', turns, 0, 0, 'WITHSCORES'))
    if not project then break end
    project, first = first or project, nil
    local count, rest = take(i, project)
    if count > 0 then
      redis.call('ZINCRBY', turns, count * estimate, project)
      if project ~= '' then redis.call('HINCRBY', COUNTS, list, -count) end
      level = math.max(level, tonumber(used))
    end
    if rest == 0 then
      -- Or an endless run of new projects, each with one task, would keep the others waiting.
      level = level + count * estimate / redis.call('ZCARD', turns)
      leave(list, project)
    end
  end
  local least = tonumber(redis.call('ZRANGE', turns, 0, 0, 'WITHSCORES')[2])
  if least then
    -- A newcomer goes first, until newcomers have had a whole round's worth of turns.
    local entry = level - least <= estimate and math.min(level, least) - 1e-6 or level
    redis.call('ZREMRANGEBYSCORE', idle, '-inf', entry)
    redis.call('ZADD', idle, level, LEVEL, entry, ENTRY)
  else
    forget(list)
  end
  return length_of(list) + (redis.call('HGET', COUNTS, list) or 0)
end

local has_projects = redis.call('EXISTS', COUNTS) == 1
for i = 3, #KEYS do
  local shared = has_projects and redis.call('HEXISTS', COUNTS, KEYS[i]) == 1
  reply[1] = reply[1] + (shared and take_in_turn(i) or select(2, take(i, false)))
end
return reply
