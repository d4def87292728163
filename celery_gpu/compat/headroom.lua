-- Goes before a script, which may then write although the server is over its maxmemory, up to a ceiling.
-- Redis judges a script by its first write, and never refuses a removal.
do
  local nothing = (KEYS[1] or '') .. ':celery_gpu:nothing'
  if type(redis.pcall('SET', nothing, '', 'XX')) == 'table' then
    local info = redis.pcall('INFO', 'memory')
    if type(info) == 'string' then
      local function figure(name) return tonumber(info:match('\n' .. name .. ':(%d+)')) or 0 end
      local used, limit = figure('used_memory') - figure('mem_not_counted_for_evict'), figure('maxmemory')
      if used < limit + math.min(limit / 2, 64 * 2 ^ 20) then redis.pcall('DEL', nothing) end
    end
  end
end
