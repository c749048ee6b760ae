-- Deletes each of KEYS if it still holds the entry at the same place in ARGV, and says which it did.

local replies = redis.call('MGET', unpack(KEYS))
for i, key in ipairs(KEYS) do
  replies[i] = replies[i] == ARGV[i] and redis.call('DEL', key) or 0
end
return replies
