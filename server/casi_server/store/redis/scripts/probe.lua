-- A read-only Redis refuses this, and a full one, which is still of use, does not.

return redis.call('DEL', KEYS[1])
