-- Corrects what projects have used. KEYS: lists. ARGV: for each, a project and the seconds to add.
for i, list in ipairs(KEYS) do
  local project, seconds = ARGV[2 * i - 1], tonumber(ARGV[2 * i])
  if redis.call('HEXISTS', COUNTS, list) == 1 then
    local turns, idle = beside(list, 'turns:'), beside(list, 'idle:')
    local among, level = score(turns, project) and turns or idle, score(idle, LEVEL) or 0
    local used = math.max(0, (score(among, project) or level) + seconds)
    redis.call('ZREM', among, project)  -- a removal first lets the script run at the memory limit
    redis.call('ZADD', among, used, project)
    if seconds < 0 then redis.call('ZADD', idle, 'XX', 'LT', used, LEVEL, used, ENTRY) end
  end
end
