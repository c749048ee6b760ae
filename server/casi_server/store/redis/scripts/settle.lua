-- Reads a run's budget, and puts back what Redis has lost of it. With ARGV[4] it also takes a step:
-- 'step' moves one reservation to the counts asked for if the budget allows, and 'add' raises the
-- total. docs/internals.md describes the keys.
--
-- Returns the time, the run's record, its calls reserved, whether the caller's record was ahead of
-- ours, and the calls charged (or added) and held on the step's receipt.

local budgets, changes, receipts, deadlines = unpack(KEYS)
local run, known_text, default_total = ARGV[1], ARGV[2], tonumber(ARGV[3])
local DAY_MS = 86400000

local clock = redis.call('TIME')
local now_us = clock[1] * 1e6 + clock[2]
local now_ms = math.floor(now_us / 1000)

-- Lua would print a large number with an exponent.
local function digits(number)
  return string.format('%.0f', number)
end

local function parse_record(text)
  local total, set_at, charged, refunded = string.match(text or '', '^(%S+) (%d+) (%d+) (%d+)$')
  if not total or not (total == '-' or string.match(total, '^%d+$')) then return nil end
  return {total = total, set_at = set_at + 0, charged = charged + 0, refunded = refunded + 0}
end

local function format_record(r)
  return string.format('%s %.0f %.0f %.0f', r.total, r.set_at, r.charged, r.refunded)
end

local function read_receipt(slot)
  local text = redis.call('HGET', receipts, 'slot:' .. slot) or '0 0 0 '
  local step, charged, held, of_run = string.match(text, '^(%d+) (%d+) (%d+) (.*)$')
  return {step = step + 0, charged = charged + 0, held = held + 0, run = of_run}
end

local function reserve(of_run, calls)
  local field = 'reserved:' .. of_run
  if calls ~= 0 and redis.call('HINCRBY', receipts, field, digits(calls)) <= 0 then
    redis.call('HDEL', receipts, field)
  end
end

local function write_receipt(slot, r, lasts_ms)
  local counts = string.format('%.0f %.0f %.0f ', r.step, r.charged, r.held)
  redis.call('HSET', receipts, 'slot:' .. slot, counts .. r.run)
  redis.call('ZADD', deadlines, digits(now_ms + lasts_ms), slot)
end

-- The receipt stays for a day, to recognise late commands.
local function free_hold(slot, receipt)
  reserve(receipt.run, -receipt.held)
  receipt.held = 0
  write_receipt(slot, receipt, DAY_MS)
end

local function expire_receipts()
  local due = redis.call('ZRANGEBYSCORE', deadlines, '-inf', digits(now_ms), 'LIMIT', 0, 1000)
  for _, slot in ipairs(due) do
    local receipt = read_receipt(slot)
    if receipt.held > 0 then
      free_hold(slot, receipt)
    else
      redis.call('HDEL', receipts, 'slot:' .. slot)
      redis.call('ZREM', deadlines, slot)
    end
  end
end

local function reserved()
  return tonumber(redis.call('HGET', receipts, 'reserved:' .. run) or 0)
end

-- Every field of a record only grows, so the larger is the newer. Deleting a budget sets its total
-- to '-', and forgives what was charged before. records.py merges in the same way.
local function merge(record, known)
  local older, newer = known, record
  if known.set_at > record.set_at then older, newer = record, known end
  local forgiven = newer.total == '-' and newer.set_at > older.set_at and older.charged or 0
  record.total, record.set_at = newer.total, newer.set_at
  record.charged = math.max(record.charged, known.charged)
  record.refunded = math.max(record.refunded, known.refunded, forgiven)
end

-- Steps are numbered in the order sent, and state counts, not increments: a step that comes twice
-- or late changes nothing.
local function take_step(record, total)
  local slot, first_step, step = ARGV[5], ARGV[6] + 0, ARGV[7] + 0
  local acknowledged, charged, held, hold_ms = ARGV[8] + 0, ARGV[9] + 0, ARGV[10] + 0, ARGV[11] + 0
  local receipt = read_receipt(slot)
  if step <= receipt.step then return receipt end
  reserve(receipt.run, -receipt.held)
  if receipt.step < first_step then receipt = {charged = 0, held = 0, run = run} end
  receipt.step, receipt.charged = step, math.max(receipt.charged, acknowledged)

  local left = math.max(total - (record.charged - record.refunded), 0)
  local available = math.max(left - reserved(), receipt.held)
  local extra = charged - receipt.charged
  if extra <= left and extra + held <= available then
    record.charged = record.charged + math.max(extra, 0)
    record.refunded = math.min(record.refunded + math.max(-extra, 0), record.charged)
    receipt.charged, receipt.held = charged, held
  end
  reserve(run, receipt.held)
  write_receipt(slot, receipt, receipt.held > 0 and hold_ms or DAY_MS)
  return receipt
end

-- What a reservation held when its budget was deleted must not weigh on the run's next budget.
local function drop_hold(slot)
  local receipt = read_receipt(slot)
  if receipt.held > 0 and ARGV[7] + 0 > receipt.step then free_hold(slot, receipt) end
end

-- The receipt makes a repeated request change nothing.
local function add(record, total)
  local slot, calls, most = ARGV[5], ARGV[6] + 0, ARGV[7] + 0
  local receipt = read_receipt(slot)
  if receipt.step > 0 then return receipt end
  if calls > most - total then return nil end
  record.total, record.set_at = digits(total + calls), math.max(now_ms, record.set_at + 1)
  receipt = {step = 1, charged = calls, held = 0, run = run}
  write_receipt(slot, receipt, DAY_MS)
  return receipt
end

local function save(text)
  local newest = redis.call('ZREVRANGE', changes, 0, 0, 'WITHSCORES')[2] or 0
  redis.call('HSET', budgets, run, text)
  redis.call('ZADD', changes, digits(math.max(now_us, newest + 1)), run)
end

-- A full Redis refuses a script only at its first write, and never a deletion. Budgets are tiny, and
-- a cache that has filled Redis should not stop the runs that have one.
redis.call('HDEL', receipts, '')
expire_receipts()

local stored_text = redis.call('HGET', budgets, run)
local stored, known = parse_record(stored_text), parse_record(known_text)
if stored_text and not stored and not known then
  return redis.error_reply('ERR its record is unreadable: remove it from ' .. budgets .. ' with HDEL')
end
local record = stored or parse_record('- 0 0 0')
if known then merge(record, known) end
local was_behind = known and format_record(record) ~= stored_text

local total = tonumber(record.total) or default_total
local step = ({step = take_step, add = add})[ARGV[4] or '']
if step == take_step and not total then drop_hold(ARGV[5]) end
local receipt = total and step and step(record, total) or {charged = 0, held = 0}
local text = format_record(record)
local exists = stored or known or receipt.step
if exists and text ~= stored_text then save(text) end
return {now_ms, exists and text or '', reserved(), was_behind and 1 or 0, receipt.charged, receipt.held}
