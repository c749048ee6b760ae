-- Reads entries of one page and, if it is given entries, writes those that are lacking.
--
-- A page is two hashes, from 16-byte ids to entries. Time is cut into buckets of half the TTL. One
-- hash takes the writes of even buckets and the other those of odd ones, and each expires just
-- before its next turn. An entry is float64s, and the first is how many, itself included.
--
-- Returns what each id already had, padded with zeros to one width, or '' if none had anything.

local ids, entries, ttl_ms = ARGV[1], ARGV[2], tonumber(ARGV[3])
local ID_BYTES, FIELD_BYTES, MOST_HASH_BYTES = 16, 100, tonumber(ARGV[4])
if entries == '' and redis.call('EXISTS', unpack(KEYS)) == 0 then return '' end

local sub = string.sub
local count = #ids / ID_BYTES
local fields, found, widest = {}, {}, 0
for i = 1, count do fields[i] = sub(ids, (i - 1) * ID_BYTES + 1, i * ID_BYTES) end

for _, hash in ipairs(KEYS) do
  local kind = redis.call('TYPE', hash).ok
  if kind == 'hash' then
    for i, entry in ipairs(redis.call('HMGET', hash, unpack(fields))) do
      if entry and #entry > 8 and #entry == 8 * struct.unpack('<d', entry) then
        found[i] = entry
        if #entry > widest then widest = #entry end
      end
    end
  elseif kind ~= 'none' then
    redis.call('UNLINK', hash)
  end
end

local new, size, width = {}, 0, #entries / count
for i = 1, width > 0 and count or 0 do
  if not found[i] then
    new[size + 1], new[size + 2] = fields[i], sub(entries, (i - 1) * width + 1, i * width)
    size = size + 2
  end
end
if size > 0 then
  local clock = redis.call('TIME')
  local bucket = math.floor((clock[1] * 1000 + clock[2] / 1000) / (ttl_ms / 2))
  local current, other = KEYS[1 + bucket % 2], KEYS[2 - bucket % 2]
  redis.call('HSET', current, unpack(new))
  redis.call('PEXPIREAT', current, string.format('%.0f', (bucket + 2) * ttl_ms / 2 - 5), 'LT')
  if redis.call('HLEN', current) * (FIELD_BYTES + width) > MOST_HASH_BYTES then
    redis.call('UNLINK', other)
    redis.call('RENAME', current, other)
  end
end

if widest == 0 then return '' end
local zeros = string.rep('\0', widest)
for i = 1, count do
  local entry = found[i]
  found[i] = not entry and zeros or #entry == widest and entry or entry .. sub(zeros, #entry + 1)
end
return table.concat(found)
