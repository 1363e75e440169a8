-- What is kept of the past: finished requests, each request's timeline, and the deployment's totals.

local function uid_named(tenant, id)
  return call('GET', P .. 'name:' .. tenant .. ':' .. id) or call('HGET', P .. 'moved-names:' .. tenant, id)
end

-- Counts a finished request against the memory budget.
local function keep(uid, settled_at)
  local KEYS_AND_INDEXES = 1650 -- about what Redis needs for a request beside these fields
  local key, size = P .. 'request:' .. uid, KEYS_AND_INDEXES
  for _, field in ipairs({'record', 'input', 'answer', 'timeline'}) do size = size + call('HSTRLEN', key, field) end
  call('HSET', key, 'size', whole(size))
  call('ZADD', P .. 'kept', settled_at, uid .. ' ' .. whole(size))
  count('kept-bytes', 'total', size)
end

local ENDINGS = {c = 'completed', f = 'failed', a = 'aborted', e = 'expired'} -- stored by their first letter

-- All that Redis has of a request that was moved to the file store; nil for any other.
local function moved(uid)
  local row = call('HGET', P .. 'moved', uid)
  if not row then return nil end
  local pack, start, length, rest = string.match(row, '^(%S+) (%d+) (%d+) (.*)$')
  local status, jobs, work, created, tenant, id = string.match(rest, '^(%a) (%d+)(%S*) (%d+) (%S+) (.*)$')
  return {pack = pack, start = start, length = length, rest = rest, status = ENDINGS[status], jobs = jobs,
    work = work, listed = created .. ':' .. uid, tenant = tenant, id = id}
end

local function labels_of(lane)
  local priority, task, model = string.match(lane, '^%d+:([^:]*):([^:]*):[^:]*:([^:]*):')
  return 'task=' .. task .. ' model=' .. model .. ' priority=' .. priority
end

-- A long list of prompts has to stay cheap, and its few mishaps still have to show. So only its first jobs are followed
-- from the start, and another from its first mishap on. Each kind of mishap has so many lines to itself.
local FOLLOWED_JOBS, MISHAPS_OF_A_KIND = 8, 16
local MISHAPS = {moved = true, returned = true, retried = true, dead = true}

-- Adds "milliseconds kind job worker [name]" to a request's timeline. Its final status has no job and no worker, and
-- only a custom task's calls and steps have a name.
local function note(uid, kind, index, member, name)
  local request = call('HMGET', P .. 'request:' .. uid, 'listed', 'timeline')
  if not request[1] then return end -- a batch's row
  local timeline = request[2] or ''
  if MISHAPS[kind] then
    if select(2, string.gsub(timeline, ' ' .. kind .. ' ', '')) >= MISHAPS_OF_A_KIND then return end
  elseif index then
    -- Only a task of many steps, or a job that comes back without end, gets this far.
    if #timeline > (name and 15360 or 16384) then return end
    if tonumber(index) >= FOLLOWED_JOBS and not string.find(timeline, ' ' .. index .. ' ', 1, true) then return end
  end
  local worker = member and call('HGET', P .. 'names', member) or ''
  local line = whole(now()) .. ' ' .. kind .. ' ' .. (index or '') .. ' ' .. worker .. (name and ' ' .. name or '') .. '\n'
  call('HSET', P .. 'request:' .. uid, 'timeline', timeline .. line)
end

-- Adds what a service has counted to the totals, unless this is a repeat. Takes all the arguments that are left.
local function add_counts(member)
  if not more() then return end
  local key, number = P .. 'counted:' .. member, arg()
  if tonumber(number) <= tonumber(call('GET', key) or 0) then return end
  call('SET', key, number, 'EX', 86400) -- it outlives the lease, since a repeat can come after a long silence
  while more() do call('HINCRBYFLOAT', P .. 'totals', arg(), arg()) end
end

