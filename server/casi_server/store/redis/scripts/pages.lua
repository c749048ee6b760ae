-- Reads entries and, if asked, writes those that are lacking. docs/internals.md has the format.
--
-- KEYS  for each shard of each page, its current hash and its previous one
-- ARGV  the ids, end to end; how many are in each shard, as 16-bit numbers; an entry for each id,
--       end to end, or ''; a lease to write in place of entries, or ''; a hash's life in
--       milliseconds; its most bytes; and then any entries that are to be deleted where found
--
-- Returns the places, from 0, of the ids that already had something, and what they had.

local ids, counts, entries, lease = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local ttl_ms, most_bytes = tonumber(ARGV[5]), tonumber(ARGV[6])
local ID_BYTES, FIELD_BYTES = 16, 100
local width = #entries * ID_BYTES / #ids
local writing = width > 0 or lease ~= ''
local sub = string.sub
local void = {}
for i = 7, #ARGV do void[ARGV[i]] = true end

local function read(hash, fields, found)
  local kind = redis.call('TYPE', hash).ok
  if kind == 'hash' then
    for i, entry in ipairs(redis.call('HMGET', hash, unpack(fields))) do
      if void[entry] then
        redis.call('HDEL', hash, fields[i])
      elseif entry then
        found[i] = entry
      end
    end
  elseif kind ~= 'none' and writing then
    redis.call('UNLINK', hash)
  end
end

-- A hash takes entries for half of its life, or until it is full, and is then only read.
local function write(current, previous, pairs)
  local life_ms = redis.call('PTTL', current)
  if life_ms ~= -2 then
    local bytes = tonumber(redis.call('HGET', current, 'bytes')) or most_bytes
    if life_ms < ttl_ms / 2 or bytes >= most_bytes then
      redis.call('UNLINK', previous)
      redis.call('RENAME', current, previous)
      redis.call('PEXPIRE', previous, ttl_ms, 'NX')
      life_ms = -2
    end
  end
  local added = redis.call('HSET', current, unpack(pairs))
  if life_ms == -2 then redis.call('PEXPIRE', current, ttl_ms) end
  redis.call('HINCRBY', current, 'bytes', added * FIELD_BYTES + #pairs / 2 * width)
end

local places, standing, first = {}, {}, 0
for shard = 1, #KEYS / 2 do
  local current, previous = KEYS[2 * shard - 1], KEYS[2 * shard]
  local count = struct.unpack('<H', counts, 2 * shard - 1)
  local fields, found, pairs, size = {}, {}, {}, 0
  for i = 1, count do
    fields[i] = sub(ids, (first + i - 1) * ID_BYTES + 1, (first + i) * ID_BYTES)
  end
  read(previous, fields, found)
  read(current, fields, found)
  for i = 1, count do
    local old, place = found[i], first + i - 1
    if old and not (width > 0 and #old % 8 ~= 0) then -- an entry replaces a lease
      places[#places + 1], standing[#standing + 1] = place, old
    elseif writing then
      pairs[size + 1] = fields[i]
      pairs[size + 2] = width > 0 and sub(entries, place * width + 1, (place + 1) * width) or lease
      size = size + 2
    end
  end
  if size > 0 then write(current, previous, pairs) end
  first = first + count
end
return {places, standing}
