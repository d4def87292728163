-- Extends a worker's lease, on the server's clock, unless it has been swept.
-- KEYS: leases, tombstone. ARGV: worker, seconds.
if redis.call('EXISTS', KEYS[2]) == 1 then return 0 end
local time = redis.call('TIME')
redis.call('ZREM', KEYS[1], ARGV[1])  -- a removal first lets the script run at the memory limit
redis.call('ZADD', KEYS[1], string.format('%.4f', time[1] + time[2] / 1e6 + ARGV[2]), ARGV[1])
return 1
