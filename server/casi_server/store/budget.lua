-- Reads one budget, puts back what Redis has lost of it, and may take one action on it.
--
-- A record is "TOTAL SET_AT CHARGED REFUNDED", and later releases must keep reading it. TOTAL is "-"
-- for the default, SET_AT is in milliseconds, and the calls spent are CHARGED less REFUNDED.
-- A receipt makes a command that comes twice, or late, change nothing. A payment's holds CHARGED as
-- it then stood, or 0 once there is nothing to refund.
--
-- Returns the record, the receipt or -1, and whether the caller's copy was ahead of ours.

local records, deletions, receipt_key = unpack(KEYS)
local name, copy_text, default, action = unpack(ARGV)
local calls, receipt_copy, receipt_seconds = tonumber(ARGV[5]), tonumber(ARGV[6]), ARGV[7]

local function digits(number) -- Lua would print a large one with an exponent
  return string.format('%.0f', number)
end

local function parse(text)
  local total, set_at, charged, refunded = string.match(text or '', '^(%S+) (%d+) (%d+) (%d+)$')
  if total and (total == '-' or string.match(total, '^%d+$')) then
    return {total = total, set_at = set_at + 0, charged = charged + 0, refunded = refunded + 0}
  end
end

local function format(r)
  return string.format('%s %.0f %.0f %.0f', r.total, r.set_at, r.charged, r.refunded)
end

-- A full Redis refuses a script only at its first write, and never a deletion. Budgets are tiny, and
-- a cache that has filled Redis should not stop the runs that have one.
redis.call('HDEL', deletions, '')

local stored = redis.call('HGET', records, name)
local record, copy = parse(stored), parse(copy_text)
if stored and not record and not copy then
  return redis.error_reply('ERR its record is unreadable: remove it from ' .. records .. ' with HDEL')
end
record, copy = record or parse('- 0 0 0'), copy or parse('- 0 0 0')

-- All but the total only grow, so the larger is the newer. A deletion is a newer total of "-" that
-- forgives the charges before it. Its record stays, so that no older copy brings the budget back.
local older, newer = copy, record
if copy.set_at > record.set_at then older, newer = record, copy end
if newer.total == '-' and newer.set_at > older.set_at then
  record.refunded = math.max(record.refunded, older.charged)
end
record.total, record.set_at = newer.total, newer.set_at
record.charged = math.max(record.charged, copy.charged)
record.refunded = math.max(record.refunded, copy.refunded)
local was_behind = format(record) ~= (stored or '- 0 0 0')

local total = tonumber(record.total) or tonumber(default)
local receipt = tonumber(redis.call('GET', receipt_key))
local clock = redis.call('TIME')
local later = math.max(clock[1] * 1000 + math.floor(clock[2] / 1000), record.set_at + 1)
if action == 'pay' and total and not receipt then
  receipt = 0
  if calls <= total - record.charged + record.refunded then
    record.charged = record.charged + calls
    receipt = record.charged
  end
elseif action == 'refund' then
  if (receipt or receipt_copy) > (tonumber(redis.call('HGET', deletions, name)) or 0) then
    record.refunded = math.min(record.refunded + calls, record.charged)
  end
  receipt = 0
elseif action == 'add' and total and not receipt and calls <= 2 ^ 53 - total then
  record.total, record.set_at, receipt = digits(total + calls), later, calls
elseif action == 'set' and not receipt then
  record.total, record.set_at, receipt = digits(calls), later, 0
elseif action == 'delete' and not receipt then
  record.total, record.set_at, record.refunded, receipt = '-', later, record.charged, 0
  redis.call('HSET', deletions, name, digits(record.charged)) -- no payment before it is refunded
end

local text = format(record)
if text ~= (stored or '- 0 0 0') then redis.call('HSET', records, name, text) end
if receipt then redis.call('SET', receipt_key, digits(receipt), 'EX', receipt_seconds) end
return {text, receipt or -1, was_behind and 1 or 0}
