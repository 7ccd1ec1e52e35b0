-- Every step of a Redis lock. KEYS: the lock, and the three keys that all locks share.
local lock, counter, deadlines, promotion = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local step, owner, round, ttl, extra = ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5]

-- Each step returns a verdict, a number, how many replicas have ever confirmed a write, and how many are online.
local YES, NO, EVICTED, STARTED, PROMOTED = 1, 0, 2, 3, 4

-- The server's own refusal does not say which command it means.
local function call(name, ...)
  local reply = redis.pcall(name, ...)
  if type(reply) ~= 'table' or not reply.err then return reply end
  if reply.err:find("can't run this command") or reply.err:find('no permissions to run') then
    error('the Redis user may not run ' .. name .. '; allow it with +' .. name:lower(), 0)
  end
  -- The command has done nothing. This raises its error, in the form that the server's version needs.
  return redis.call(name, ...)
end

-- The value is a contender's random id and its round. A request that comes late, from an earlier
-- round, finds nothing of its own.
local value = call('GET', lock)
local ours = value and value:sub(1, #owner) == owner and tonumber(value:sub(#owner + 1)) <= tonumber(round)

-- The lock's key has an expiry, so a full server may evict it. `deadlines` has none, and keeps the end of each
-- hold twice: under the lock's name, and under its value to show whose it is.
local function own_deadline(under)
  local deadline = call('ZSCORE', deadlines, lock)
  return deadline and deadline == call('ZSCORE', deadlines, under)
end

-- Returns YES if the lock was still ours. Waiters are woken if `extra` is 1.
if step == 'release' then
  if ours then call('DEL', lock) end
  local under = ours and value or owner .. round
  local cleared = pcall(function()
    if own_deadline(under) then call('ZREM', deadlines, lock, under) end
  end)
  local published = extra ~= '1' or pcall(call, 'PUBLISH', lock, '')
  -- The number is 1 if either was refused.
  return {ours and YES or NO, cleared and published and 0 or 1, 0, 0}
end

local time = call('TIME')
local micros = time[1] * 1000000 + time[2]
local now = math.floor(micros / 1000)

local function whole(number) return string.format('%.0f', number) end

local function record(under, token)
  call('ZADD', deadlines, whole(now + ttl), lock, whole(now + ttl), under)
  if token > tonumber(call('GET', counter) or 0) then call('SET', counter, whole(token)) end
  return token
end

local replication = call('INFO', 'replication')

local function yes(number)
  local _, confirming = replication:gsub('state=online,offset=[1-9]', '')
  local _, online = replication:gsub('state=online', '')
  return {YES, number, confirming, online}
end

-- Returns YES if the lock is still ours, and records the token (`extra`) that was agreed.
if step == 'renew' then
  if not ours then return {NO, 0, 0, 0} end
  -- This comes first, since a full server refuses a script whose first write may need memory.
  call('PEXPIRE', lock, ttl)
  record(value, tonumber(extra))
  return yes(0)
end

-- The step 'take' returns YES and a token, or else the ms for which it is no use asking again.
-- `extra` is the restart delay, in ms.
local delay = tonumber(extra)

-- A former replica has a second replication id. Nothing says when it was promoted, so the first to see it does.
local promoted = now - delay
if delay > 0 and replication:find('master_replid2:0*[1-9a-f]') then
  local id = replication:match('master_replid:(%x+)')
  promoted = tonumber((call('GET', promotion) or ''):match(id .. ' (%d+)') or now + 1)
  if promoted > now then
    promoted = now
    call('SET', promotion, id .. ' ' .. whole(now))
  end
end

if value and not ours then return {NO, call('PTTL', lock), 0, 0} end

local memory = call('INFO', 'memory')
local policy = memory:match('maxmemory_policy:(allkeys[%w-]*)')
if policy and not memory:find('\nmaxmemory:0\r') then
  return redis.error_reply('ERR under maxmemory-policy ' .. policy .. ' Redis may evict every trace of a held lock; '
    .. 'set it to noeviction or a volatile policy, or use another server')
end

if delay > 0 then
  -- Uptime is the difference of two whole seconds, so it may be one too high.
  local uptime = (call('INFO', 'server'):match('uptime_in_seconds:(%-?%d+)') - 1) * 1000
  if uptime < delay then return {STARTED, delay - math.min(uptime, now - promoted), 0, 0} end
  if now - promoted < delay then return {PROMOTED, delay - (now - promoted), 0, 0} end
end

local deadline = tonumber(call('ZSCORE', deadlines, lock) or 0)
if not value and deadline > now then return {EVICTED, deadline - now, 0, 0} end

call('SET', lock, owner .. round, 'PX', ttl)
call('ZREMRANGEBYSCORE', deadlines, '-inf', whole(now))
if ours then call('ZREM', deadlines, value) end
-- The clock keeps tokens growing when the counter has been lost.
return yes(record(owner .. round, math.max(micros, (call('GET', counter) or 0) + 1)))
