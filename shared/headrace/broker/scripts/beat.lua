-- Renews a service's lease, adds up what it has counted, and rescues the work of those whose lease is over.
-- Returns {leases, backlog, order, drain, the workers that are ready}.
local member, record, lease, name, kind, model = arg(), arg(), tonumber(arg()), arg(), arg(), arg()
local TRIES, DEAD_LETTERS, DEATHS, DEATHS_MS = 3, 1000, 20, 300000

-- A gap between heartbeats counts for a quarter of a lease at most, so an outage expires nobody.
local wall = now()
local passed = wall - tonumber(call('HGET', P .. 'clock', 'wall') or wall)
local time = clock() + math.max(0, math.min(passed, lease / 4))
call('HSET', P .. 'clock', 'time', whole(time), 'wall', whole(wall))
renew(member, lease)
if call('HSET', P .. 'about', member, record) == 1 then call('HSET', P .. 'names', member, name) end
if kind ~= '' and call('HGET', P .. 'kinds', member) ~= kind then call('HSET', P .. 'kinds', member, kind) end
if model ~= '' then call('HSET', P .. 'seen', model, whole(time)) end
add_counts(member)

-- Puts a dead worker's job back on its lane. One that keeps making no progress, even alone, becomes a dead letter.
local function rescue(dead, ref)
  local uid, index = split(ref)
  local jobs = P .. 'jobs:' .. uid
  local _, length, alone = lease_of(dead, ref)
  local lane = place_of(uid, index)
  if call('LLEN', P .. 'journal:' .. ref) == length then
    call('HINCRBY', jobs, 'stalls:' .. index, 1)
    if alone and call('HINCRBY', jobs, 'tries:' .. index, 1) >= TRIES then
      local reason = 'the worker died or hung on each of ' .. whole(TRIES) .. ' tries to run this prompt alone'
      local request = call('HMGET', P .. 'request:' .. uid, 'tenant', 'id')
      call('XADD', P .. 'dead', 'MAXLEN', whole(DEAD_LETTERS), '*', 'format', FORMAT, 'tenant', request[1],
        'id', request[2], 'index', index, 'lane', lane, 'reason', reason)
      call('HSET', jobs, 'failure:' .. index, reason)
      note(uid, 'dead', index, dead)
      tally('dead_letters ' .. labels_of(lane))
      close(uid, index, 'failed')
      return
    end
  end
  tally('takeovers ' .. labels_of(lane))
  release(dead, ref, 'retried')
end

local function note_death(dead)
  local worker = call('HEXISTS', P .. 'kinds', dead) == 1 and call('HGET', P .. 'names', dead)
  if not worker then return end
  call('ZADD', P .. 'deaths', whole(wall), worker)
  call('ZREMRANGEBYRANK', P .. 'deaths', 0, whole(-DEATHS - 1))
  call('PEXPIRE', P .. 'deaths', whole(DEATHS_MS))
end

for _, dead in ipairs(call('ZRANGEBYSCORE', P .. 'members', '-inf', whole(time))) do
  local ours = true
  for _, ref in ipairs(call('HKEYS', P .. 'held:' .. dead)) do
    if call('HGET', P .. 'request:' .. split(ref), 'format') == FORMAT then rescue(dead, ref) else ours = false end
  end
  for _, uid in ipairs(call('SMEMBERS', P .. 'tethered:' .. dead)) do
    if call('HGET', P .. 'request:' .. uid, 'format') ~= FORMAT then ours = false end
  end
  if ours then -- work of another format is left for a release that reads it
    note_death(dead)
    forget(dead)
  end
end
local order = controller() and call('HGET', P .. 'orders', member) or ''
local workers = {}
for _, worker in ipairs(kind ~= '' and call('HKEYS', P .. 'kinds') or {}) do
  -- A service of an earlier release forgets a member, and leaves its kind.
  if call('ZSCORE', P .. 'members', worker) then table.insert(workers, worker) else call('HDEL', P .. 'kinds', worker) end
end
local held, drain = call('HGETALL', P .. 'held:' .. member), call('HGET', P .. 'drains', member) or ''
return reply({held, backlog(kind ~= '' and member), order, drain, workers})
