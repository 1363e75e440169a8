-- What is kept of the past: each request's timeline, and the deployment's totals.

local function labels_of(lane)
  local priority, task, model = string.match(lane, '^%d+:([^:]*):([^:]*):[^:]*:([^:]*):')
  return 'task=' .. task .. ' model=' .. model .. ' priority=' .. priority
end

-- A long list of prompts has to stay cheap, and its few mishaps still have to show. So only its first jobs are followed
-- from the start, and another from its first mishap on. Each kind of mishap has so many lines to itself.
local FOLLOWED_JOBS, MISHAPS_OF_A_KIND = 8, 16
local MISHAPS = {moved = true, returned = true, retried = true, dead = true}

-- Adds "milliseconds kind job worker" to a request's timeline. Its final status has no job and no worker.
local function note(uid, kind, index, member)
  local request = call('HMGET', P .. 'request:' .. uid, 'listed', 'timeline')
  if not request[1] then return end -- a batch's row
  local timeline = request[2] or ''
  if MISHAPS[kind] then
    if select(2, string.gsub(timeline, ' ' .. kind .. ' ', '')) >= MISHAPS_OF_A_KIND then return end
  elseif index then
    if #timeline > 16384 then return end -- only a job that comes back without end gets this far
    if tonumber(index) >= FOLLOWED_JOBS and not string.find(timeline, ' ' .. index .. ' ', 1, true) then return end
  end
  local worker = member and call('HGET', P .. 'names', member) or ''
  local line = whole(now()) .. ' ' .. kind .. ' ' .. (index or '') .. ' ' .. worker .. '\n'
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

