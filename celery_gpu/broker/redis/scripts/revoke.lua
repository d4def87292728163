-- Adds a revoke, and drops those that are too old or too many.
-- KEYS: revokes. ARGV: the revoke, the seconds that one is kept.
local oldest = string.format('%.0f', math.max(0, redis.call('TIME')[1] - ARGV[2]) * 1000)
redis.call('XTRIM', KEYS[1], 'MINID', oldest)  -- a removal first lets the script run at the memory limit
redis.call('XADD', KEYS[1], 'MAXLEN', '~', 100000, '*', 'revoke', ARGV[1])
redis.call('EXPIRE', KEYS[1], ARGV[2])
