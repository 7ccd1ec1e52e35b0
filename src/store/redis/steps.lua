-- Every step of a Redis lock. KEYS: the lock, and the token counter that all locks share.
local lock, counter = KEYS[1], KEYS[2]
local step, owner, round, ttl, extra = ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5]

-- The value is a contender's random id and its round. A request that comes late, from an earlier
-- round, finds nothing of its own.
local value = redis.call('GET', lock)
local ours = value and value:sub(1, #owner) == owner and tonumber(value:sub(#owner + 1)) <= tonumber(round)

local function raise(token)
  local last = tonumber(redis.call('GET', counter) or 0)
  if token > last then redis.call('SET', counter, string.format('%.0f', token)) end
  return token
end

-- Returns {1, token}, {0, ms until the holder's key expires}, or {-1, 0} before the restart delay
-- (`extra`, in ms) is over.
if step == 'take' then
  if value and not ours then return {0, redis.call('PTTL', lock)} end
  if tonumber(extra) > 0 then
    -- Uptime is the difference of two whole seconds, so it may be one too high.
    local uptime = tonumber(redis.call('INFO', 'server'):match('uptime_in_seconds:(%-?%d+)'))
    if (uptime - 1) * 1000 < tonumber(extra) then return {-1, 0} end
  end
  redis.call('SET', lock, owner .. round, ours and 'XX' or 'NX', 'PX', ttl)
  -- The clock keeps tokens growing when the counter has been lost.
  local now = redis.call('TIME')
  return {1, raise(math.max(now[1] * 1000000 + now[2], (redis.call('GET', counter) or 0) + 1))}
end

-- Returns {1, 0} if the lock is still ours, and records the token (`extra`) that was agreed.
if step == 'renew' then
  if not ours then return {0, 0} end
  -- This comes first, since a full server refuses a script whose first write may need memory.
  redis.call('PEXPIRE', lock, ttl)
  raise(tonumber(extra))
  return {1, 0}
end

-- Release. Returns {1, 0} if the lock was still ours. Waiters are woken if `extra` is 1.
if ours then redis.call('DEL', lock) end
if extra == '1' then redis.call('PUBLISH', lock, '') end
return {ours and 1 or 0, 0}
