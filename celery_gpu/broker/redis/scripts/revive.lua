-- Queues a dead letter's message, if the letter is still there.
-- KEYS: dead letters, their index, the queue's list. ARGV: id, message.
if redis.call('HDEL', KEYS[1], ARGV[1]) == 0 then return 0 end
redis.call('ZREM', KEYS[2], ARGV[1])
put('LPUSH', KEYS[3], ARGV[2])
return 1
