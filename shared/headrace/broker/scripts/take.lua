-- Leases jobs, lane by lane for as many places as the worker's plan says.
-- Returns {backlog, {{ref, lane, alone, job, journal, milliseconds since it was queued, fresh, streamed}...}}.
local member, token, lease = arg(), arg(), arg()
-- An "idle" take was sent long ago, so it must neither add to the worker's jobs nor give it a suspect.
local idle = arg() == 'idle'
if idle and call('EXISTS', P .. 'held:' .. member) == 1 then return {{}, {}} end
-- The milliseconds that a job waits for the worker that it prefers, and whether this one has had a place empty so long.
local patience, starved = tonumber(arg()), arg() == '1'
local STALLS_BEFORE_ALONE = 2
local LOOK_AHEAD, BUSY_PATIENCE = 64, 10 * patience -- for a worker that can fill its places with other jobs
local taken = {}

-- Whether to leave a job for the worker that it prefers. Also returns since when it has been left, if it has.
local function is_anothers(ref, id)
  local uid, index = split(ref)
  local prefers, passed = unpack(call('HMGET', P .. 'jobs:' .. uid, 'prefers:' .. index, 'passed:' .. index))
  local overdue = now() - tonumber(passed or now()) >= BUSY_PATIENCE or (starved and age_of(id) >= patience)
  return prefers and prefers ~= member and not overdue, passed
end

-- Moves a job that was read from the stream to where every worker looks first.
local function pass_over(lane, ref, id)
  local uid, index = split(ref)
  call('HSET', P .. 'jobs:' .. uid, 'passed:' .. index, whole(now()))
  call('ZADD', P .. 'returned:' .. lane, string.match(id, '^%d+'), ref)
end

-- Returns the places that the job takes.
local function grant(lane, entry, alone, fresh)
  local ref, payload = entry[2][2], entry[2][4]
  local uid, index = split(ref)
  local journal = call('LRANGE', P .. 'journal:' .. ref, 0, -1)
  call('HSET', P .. 'held:' .. member, ref, token .. ' ' .. whole(#journal) .. ' ' .. whole(alone))
  call('HSET', P .. 'jobs:' .. uid, 'holder:' .. index, member)
  call('HDEL', P .. 'jobs:' .. uid, 'prefers:' .. index, 'passed:' .. index)
  count('backlog', lane, -1)
  set_status(uid, 'running')
  note(uid, 'started', index, member)
  table.insert(taken, {ref, lane, alone, payload, journal, age_of(entry[1]), fresh, is_streamed(uid)})
  return tonumber(entry[2][6] or 1)
end

-- Returns false once the worker has a suspect, which it must run with nothing beside it.
local function take_from(lane, wanted, in_turn)
  local stream = P .. 'lane:' .. lane
  if idle and call('EXISTS', P .. 'returned:' .. lane) == 1 then return false end
  local account, pool = account_of(lane)
  if in_turn then lift(pool, account) end
  local others, skipped = reserved(lane, member)
  local left = 0 -- for the workers that they prefer
  for _, ref in ipairs(call('ZRANGE', P .. 'returned:' .. lane, 0, whole(wanted + skipped + LOOK_AHEAD - 1))) do
    if wanted <= 0 then break end
    local uid, index = split(ref)
    local _, id = place_of(uid, index)
    local anothers, passed = is_anothers(ref, id)
    if anothers then
      left = left + 1
    elseif not others[ref] then
      local entry = call('XRANGE', stream, id, id)[1]
      call('ZREM', P .. 'returned:' .. lane, ref)
      if tonumber(call('HGET', P .. 'jobs:' .. uid, 'stalls:' .. index) or 0) >= STALLS_BEFORE_ALONE then
        for _, other in ipairs(call('HKEYS', P .. 'held:' .. member)) do release(member, other) end
        taken = {}
        grant(lane, entry, 1, 0)
        return false
      end
      wanted = wanted - grant(lane, entry, 0, passed and 1 or 0)
    end
  end
  while wanted > 0 and call('HEXISTS', P .. 'backlog', lane) == 1 do
    -- One consumer name for all: who holds a job is kept in held:*, where a stale worker cannot take it back.
    local read = call('XREADGROUP', 'GROUP', 'workers', 'any', 'COUNT', 1, 'STREAMS', stream, '>')
    local entry = read and read[1] and read[1][2][1]
    if not entry then break end
    if left < LOOK_AHEAD and is_anothers(entry[2][2], entry[1]) then
      pass_over(lane, entry[2][2], entry[1])
      left = left + 1
    else
      wanted = wanted - grant(lane, entry, 0, 1)
    end
  end
  return true
end

while more() and take_from(arg(), tonumber(arg()), arg() == '1') do end
if #taken > 0 then renew(member, lease) end
return reply({backlog(member), taken})
