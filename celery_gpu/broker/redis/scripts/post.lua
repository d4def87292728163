-- Publishes a worker's notice. KEYS: the notice. ARGV: its text, the milliseconds that it lasts.
redis.call('DEL', KEYS[1])  -- a removal first lets the script run at the memory limit
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
