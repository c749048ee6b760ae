-- The eviction policy of the node that holds KEYS[1], or nothing if we may not ask. Hosted services
-- often forbid CONFIG, and seldom INFO.

local info = redis.pcall('INFO', 'memory')
return type(info) == 'string' and string.match(info, 'maxmemory_policy:(%S+)') or ''
