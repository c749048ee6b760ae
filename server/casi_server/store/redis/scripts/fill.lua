-- Writes values, or one owner's lease, to the keys that have no value yet.
--
-- KEYS  the entries
-- ARGV  the milliseconds that they are to last; then the lease, or '' and a value for each key
--
-- Returns for each key what stands in the way, or else one of these:
local WRITTEN, RENEWED, REPLACED = 0, 1, 2

local ttl_ms, lease = ARGV[1], ARGV[2] ~= '' and ARGV[2]

local function is_lease(entry)
  return string.sub(entry, 1, 6) == 'lease:'
end

local function fill(key, old, new)
  local outcome = WRITTEN
  if not old then
    if redis.call('SET', key, new, 'PX', ttl_ms, 'NX') then return WRITTEN end
    outcome = REPLACED -- MGET reads a key of another type as missing
  elseif old == lease then
    outcome = RENEWED
  elseif not is_lease(old) then
    return old
  elseif lease then
    local left_ms = redis.call('PTTL', key)
    if left_ms >= 0 and left_ms <= 2 * ttl_ms then return old end
    outcome = REPLACED -- no owner wrote this, and it would be waited for in vain
  end
  redis.call('SET', key, new, 'PX', ttl_ms)
  return outcome
end

local replies = redis.call('MGET', unpack(KEYS))
local written = {} -- since that read, in case a key comes twice
for i, key in ipairs(KEYS) do
  local new = lease or ARGV[i + 2]
  replies[i] = fill(key, written[key] or replies[i], new)
  if type(replies[i]) == 'number' then written[key] = new end
end
return replies
