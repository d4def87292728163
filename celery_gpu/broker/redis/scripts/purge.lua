-- Deletes all messages. KEYS: lists.
for _, list in ipairs(KEYS) do
  for _, each in ipairs(waiting(list)) do redis.call('UNLINK', list_of(list, each[1])) end
  forget(list)
end
