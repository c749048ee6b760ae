-- The budgets that have changed since the mark ARGV[1]: the newest ARGV[2] of them, newest first.
--
-- Returns the newest mark, the number of budgets, and the changes as pairs of run and record.

local budgets, changes = unpack(KEYS)

local changed = {}
local runs = redis.call('ZREVRANGEBYSCORE', changes, '+inf', '(' .. ARGV[1], 'LIMIT', 0, ARGV[2])
for _, run in ipairs(runs) do
  local record = redis.call('HGET', budgets, run)
  if record then table.insert(changed, {run, record}) end
end
local newest = redis.call('ZREVRANGE', changes, 0, 0, 'WITHSCORES')[2] or 0
return {tonumber(newest), redis.call('HLEN', budgets), changed}
