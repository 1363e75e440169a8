-- What becomes of jobs and requests, from their lanes to their answers.

local function set_status(uid, status)
  local was = call('HMGET', P .. 'request:' .. uid, 'status', 'tenant', 'listed')
  if was[1] == status then return end
  call('HSET', P .. 'request:' .. uid, 'status', status)
  if not was[3] then return end
  if was[1] then call('ZREM', P .. 'list:' .. was[2] .. ':' .. was[1], was[3]) end
  call('ZADD', P .. 'list:' .. was[2] .. ':' .. status, 0, was[3])
end

local function place_of(uid, index)
  return string.match(call('HGET', P .. 'jobs:' .. uid, 'at:' .. index) or '', '^(%S+) (%S+) (%d+)$')
end

local function lease_of(member, ref)
  local token, length, alone = string.match(call('HGET', P .. 'held:' .. member, ref) or '', '^(%S+) (%d+) (%d)$')
  return token, tonumber(length), alone == '1'
end

local function is_streamed(uid) return call('HEXISTS', P .. 'request:' .. uid, 'reading') end

-- Puts jobs {uid, index, lane, payload, places} of one class on their lanes.
local function enqueue(jobs, bytes)
  local added = {}
  for _, job in ipairs(jobs) do
    local stream = P .. 'lane:' .. job.lane
    if not added[job.lane] and call('EXISTS', stream) == 0 then
      call('XGROUP', 'CREATE', stream, 'workers', '0', 'MKSTREAM')
    end
    local places = (job.places or '1') ~= '1' and {'places', job.places} or {}
    local entry = call('XADD', stream, '*', 'ref', job.uid .. ':' .. job.index, 'job', job.payload, unpack(places))
    local size = whole(job.size or #job.payload)
    call('HSET', P .. 'jobs:' .. job.uid, 'at:' .. job.index, job.lane .. ' ' .. entry .. ' ' .. size)
    added[job.lane] = (added[job.lane] or 0) + 1
  end
  for lane, number in pairs(added) do
    -- A tenant saves up no claim while it has nothing waiting.
    local account, pool = account_of(lane)
    if call('HEXISTS', P .. 'backlog', lane) == 0 then lift(account, pool) end
    count('backlog', lane, number)
    post('wake', 'queued - 0 ' .. waiting(lane, whole(number)))
  end
  count('load', class_of(jobs[1].lane) .. ':jobs', #jobs)
  count('load', class_of(jobs[1].lane) .. ':bytes', bytes)
end

local cancel -- it closes jobs, and closing a custom task's job cancels its calls

-- Lets go of a custom task's model call. One that is still open is aborted, and goes when it settles.
local function drop_call(caller, uid)
  if call('SREM', P .. 'calls:' .. caller, uid) == 0 then return end
  if call('HEXISTS', P .. 'request:' .. uid, 'answer') == 0 then return cancel(uid, 'aborted') end
  call('DEL', P .. 'request:' .. uid, P .. 'cancel:' .. uid)
end

-- Takes an open job out of the queue for good, whoever holds it. Returns its holder.
local function close(uid, index, outcome)
  local lane, entry, size = place_of(uid, index)
  tally('jobs ' .. labels_of(lane) .. ' outcome=' .. outcome)
  local jobs, ref = P .. 'jobs:' .. uid, uid .. ':' .. index
  for _, own in ipairs(call('SMEMBERS', P .. 'calls:' .. ref)) do drop_call(ref, own) end
  local holder = call('HGET', jobs, 'holder:' .. index)
  if holder then
    call('HDEL', P .. 'held:' .. holder, ref)
    leave_prefix(uid, index, holder)
  else
    call('ZREM', P .. 'returned:' .. lane, ref)
    count('backlog', lane, -1)
  end
  call('XACK', P .. 'lane:' .. lane, 'workers', entry)
  call('XDEL', P .. 'lane:' .. lane, entry)
  if call('XLEN', P .. 'lane:' .. lane) == 0 then call('DEL', P .. 'lane:' .. lane) end
  call('HDEL', jobs, 'at:' .. index, 'holder:' .. index, 'stalls:' .. index, 'tries:' .. index, 'maker:' .. index)
  count('load', class_of(lane) .. ':jobs', -1)
  count('load', class_of(lane) .. ':bytes', -tonumber(size))
  if call('HINCRBY', P .. 'request:' .. uid, 'open', -1) == 0 then
    call('XADD', P .. 'results', '*', 'format', FORMAT, 'uid', uid)
    if call('EXISTS', P .. 'load') == 0 then call('DEL', P .. 'served') end
  end
  return holder
end

-- Ends a lease and puts the job at the front of its lane. Progress clears a job of suspicion.
local function release(member, ref, event)
  local uid, index = split(ref)
  note(uid, event or 'returned', index, member)
  local _, length = lease_of(member, ref)
  local lane, entry = place_of(uid, index)
  local jobs, now_length = P .. 'jobs:' .. uid, call('LLEN', P .. 'journal:' .. ref)
  if now_length > length then call('HDEL', jobs, 'stalls:' .. index, 'tries:' .. index) end
  local fingerprint = fingerprint_of(member)
  if fingerprint and now_length > tonumber(call('HGET', jobs, 'stage:' .. index) or 0) then
    call(now_length > length and 'HSET' or 'HSETNX', jobs, 'maker:' .. index, fingerprint)
  end
  call('HDEL', P .. 'held:' .. member, ref)
  call('HDEL', jobs, 'holder:' .. index)
  call('ZADD', P .. 'returned:' .. lane, string.match(entry, '^%d+'), ref)
  count('backlog', lane, 1)
  post('wake', 'queued - 0 ' .. waiting(lane, '1'))
end

-- Has no effect once every job has its result: the answer is then decided.
function cancel(uid, outcome)
  local request = call('HMGET', P .. 'request:' .. uid, 'format', 'open', 'jobs')
  if request[1] ~= FORMAT or request[2] == '0' then return false end
  call('SET', P .. 'cancel:' .. uid, outcome)
  for index = 0, tonumber(request[3]) - 1 do
    local i = whole(index)
    if place_of(uid, i) then tell(close(uid, i, outcome) or nil, 'revoked', uid, i, '') end
  end
  return true
end

-- Fails every job of a request whose answer cannot be stored, and drops all that they have written.
local function fail_whole(uid, reason)
  local jobs = P .. 'jobs:' .. uid
  for index = 0, tonumber(call('HGET', P .. 'request:' .. uid, 'jobs')) - 1 do
    local i = whole(index)
    if place_of(uid, i) then tell(close(uid, i, 'failed') or nil, 'revoked', uid, i, '') end
    call('DEL', P .. 'journal:' .. uid .. ':' .. i)
    call('HDEL', jobs, 'result:' .. i)
    call('HSET', jobs, 'failure:' .. i, reason)
  end
  call('HDEL', jobs, 'entry-bytes', 'result-bytes')
end

-- batches/prelude.lua lists the keys of batches and their background jobs.
local BACKGROUND, AT_ONCE, WHOLE_SLICE = P .. 'chores:' .. FORMAT, '1', 1000000

local function wake_background(job)
  if call('ZADD', BACKGROUND, 'XX', 'CH', AT_ONCE, job) == 1 then post('chores', '') end
end

-- A media file goes with the last request that claims it.
local function drop_claims(uid)
  for _, name in ipairs(call('SMEMBERS', P .. 'claims:' .. uid)) do
    call('SREM', P .. 'claims:' .. uid, name)
    call('ZREM', P .. 'claimants:' .. name, uid)
    if call('EXISTS', P .. 'claimants:' .. name) == 0 then wake_background('discard_media:' .. name) end
  end
end

local function finish_row(batch, slice, outcome, row)
  local LARGE_ROW = 262144 -- does not wait in Redis for the rest of its slice
  call('RPUSH', P .. 'finished:' .. batch .. ':' .. slice, outcome .. ' ' .. row)
  call('HINCRBY', P .. 'batch:' .. batch, outcome == 'completed' and outcome or 'failed', 1)
  local last = call('HINCRBY', P .. 'unfinished:' .. batch, slice, -1) == 0
  local due = last or #row > LARGE_ROW
  call('ZINCRBY', P .. 'unstored:' .. batch, whole(due and WHOLE_SLICE + 1 or 1), slice)
  if last then call('HDEL', P .. 'unfinished:' .. batch, slice) end
  if due then wake_background('advance_batch:' .. batch) end
end

-- A batch's row stops being a request when it settles.
local function settle_row(uid, batch, jobs, status, answer)
  local row, key = call('HMGET', P .. 'request:' .. uid, 'slice', 'record'), P .. 'batch:' .. batch
  call('DEL', P .. 'request:' .. uid, P .. 'cancel:' .. uid)
  call('SREM', P .. 'open:' .. batch, uid)
  drop_claims(uid)
  finish_row(batch, row[1], status, row[2] .. '\n' .. answer)
  local open, window = call('HINCRBY', key, 'open', whole(-jobs)), tonumber(call('HGET', key, 'window'))
  if open == 0 or (open < window and open + jobs >= window) then wake_background('advance_batch:' .. batch) end
end

-- A custom task's model call keeps its answer only until the task's journal has it.
local function settle_call(uid, caller, status, answer, watchers)
  drop_claims(uid)
  if call('SISMEMBER', P .. 'calls:' .. caller, uid) == 0 then
    return call('DEL', P .. 'request:' .. uid, P .. 'cancel:' .. uid)
  end
  call('HSET', P .. 'request:' .. uid, 'status', status, 'answer', answer)
  tell(watchers, 'settled', uid, status, answer)
end

-- Stores the answer of a request that has no open job. The first aggregator to do so wins.
local function settle(uid, status, answer, retention)
  local key = P .. 'request:' .. uid
  local request = call('HMGET', key, 'open', 'answer', 'jobs', 'tether', 'waiting', 'reading', 'batch',
    'receiver', 'callback', 'caller')
  if request[1] ~= '0' or request[2] then return false end
  for index = 0, tonumber(request[3]) - 1 do call('DEL', P .. 'journal:' .. uid .. ':' .. whole(index)) end
  call('DEL', P .. 'jobs:' .. uid)
  call('ZREM', P .. 'deadlines', uid)
  tally('requests origin=' .. (request[7] and 'batch' or request[10] and 'task' or 'direct') .. ' status=' .. status)
  local watchers = (request[5] or '') .. ' ' .. (request[6] or '')
  if request[7] then
    settle_row(uid, request[7], tonumber(request[3]), status, answer)
    return true
  elseif request[10] then
    settle_call(uid, request[10], status, answer, watchers)
    return true
  end
  call('HSET', key, 'answer', answer)
  set_status(uid, status)
  note(uid, status)
  call('HDEL', key, 'tether', 'waiting', 'reading', 'receiver', 'callback')
  -- A request in a pack can outlast its retention a little.
  if request[9] then owe_callback(uid, request[8], request[9], status, whole(now()), '0', 2 * retention) end
  if request[4] then call('SREM', P .. 'tethered:' .. request[4], uid) end
  call('ZADD', P .. 'expiry', whole(now() + retention), uid)
  keep(uid, whole(now()))
  tell(watchers, 'settled', uid, status, answer)
  return true
end

local function forget(member)
  for _, uid in ipairs(call('SMEMBERS', P .. 'tethered:' .. member)) do cancel(uid, 'aborted') end
  call('DEL', P .. 'tethered:' .. member)
  call('ZREM', P .. 'members', member)
  call('HDEL', P .. 'about', member)
  call('HDEL', P .. 'names', member)
  call('HDEL', P .. 'kinds', member)
  call('HDEL', P .. 'drains', member)
end

-- A request's state: {uid, status, record, answer, outcome, {index, result, failure, journal}...}.
local function describe(uid, with_jobs)
  local request = call('HMGET', P .. 'request:' .. uid, 'status', 'record', 'answer', 'jobs', 'format')
  if not request[1] then return {} end
  local state = {uid, request[1], request[2], request[3] or '', call('GET', P .. 'cancel:' .. uid) or ''}
  if with_jobs and not request[3] and request[5] == FORMAT then
    for index = 0, tonumber(request[4]) - 1 do
      local i = whole(index)
      local job = call('HMGET', P .. 'jobs:' .. uid, 'result:' .. i, 'failure:' .. i)
      local journal = job[1] and {} or call('LRANGE', P .. 'journal:' .. uid .. ':' .. i, 0, -1)
      if job[1] or job[2] or #journal > 0 then table.insert(state, {index, job[1] or '', job[2] or '', journal}) end
    end
  end
  return state
end

