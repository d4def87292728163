-- Goes before each script that knows of projects, after a line that sets `prefix`.
-- A `list` is a queue's key for one priority. It holds the messages without a project, whose label is ''.
local COUNTS = prefix .. 'celery_gpu:project_depths'
-- Kept among the idle: what the latest project to be served had used, and where the next to arrive starts.
local LEVEL, ENTRY = '@level', '@entry'

local function beside(list, kind)
  return prefix .. 'celery_gpu:' .. kind .. string.sub(list, #prefix + 1)
end

local function list_of(list, project)
  return project == '' and list or beside(list, 'project:' .. project .. '@')
end

local function length_of(key)
  return tonumber(redis.pcall('LLEN', key)) or 0  -- a key named like a queue may be anything
end

local function score(key, member)
  return tonumber(redis.call('ZSCORE', key, member))
end

-- Time spent idle earns nothing, but time that was used ahead of the others is still owed.
local function join(list, project)
  local idle = beside(list, 'idle:')
  local used = math.max(score(idle, project) or -math.huge, score(idle, ENTRY) or 0)
  redis.call('ZREM', idle, project)
  redis.call('ZADD', beside(list, 'turns:'), 'NX', used, project)
end

local function leave(list, project)
  local turns = beside(list, 'turns:')
  local used = score(turns, project)
  if redis.call('ZREM', turns, project) == 1 then redis.call('ZADD', beside(list, 'idle:'), used, project) end
end

local function forget(list)
  redis.call('HDEL', COUNTS, list)
  redis.call('UNLINK', beside(list, 'turns:'), beside(list, 'idle:'))
end

-- Each project that has messages, and how many, with the next to be served first.
local function waiting(list)
  local found = {}
  for _, project in ipairs(redis.call('ZRANGE', beside(list, 'turns:'), 0, -1)) do
    local length = length_of(list_of(list, project))
    if length > 0 then found[#found + 1] = {project, length} end
  end
  local length = length_of(list)
  if length > 0 and not score(beside(list, 'turns:'), '') then table.insert(found, 1, {'', length}) end
  return found
end

-- The label is the envelope's last field.
local function project_of(message)
  return string.match(string.sub(message, -120), '"gpu_turn": "([%w%%._~-]+)"}$')
end

-- `command` is LPUSH for the back, or RPUSH for the head.
local function put(command, list, message)
  local project = project_of(message)
  local length = redis.call(command, list_of(list, project or ''), message)
  if project then
    redis.call('HINCRBY', COUNTS, list, 1)
    if length == 1 then join(list, project) end
  end
end
