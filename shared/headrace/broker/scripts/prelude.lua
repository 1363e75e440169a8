-- Put before every script, with the files in common/. Lua does not roll back, so a script checks first and writes
-- after; and every script is safe to repeat, because a reply can be lost after the write. Payloads are opaque here.
--
--   name:TENANT:ID        string  the uid of the request that has this id
--   request:UID           hash    format, record, tenant, id, digest, status, listed, jobs, open, tether,
--                                 work (the record's Work again, for lists: JSON with no space in it),
--                                 waiting and reading (gateways to tell), timeline, trail:NAME (what short event ids
--                                 stand for), input (a stored response's items), and at last the answer and its size;
--                                 receiver and callback until it settles (see common/webhooks.lua);
--                                 a batch's row has batch and slice, and is neither named nor listed;
--                                 nor is a custom task's model call, which has caller (the task's job)
--   cancel:UID            string  the cancellation key: "aborted" or "expired"
--   jobs:UID              hash    for job I: at:I ("lane entry size", while it is open), holder:I, stalls:I,
--                                 tries:I, maker:I (the fingerprint of who began it, once it has come back),
--                                 prefix:I (its prompt's name), prefers:I (a worker), passed:I (when another left it),
--                                 stage:I (where a later stage's entries begin), and then result:I or failure:I;
--                                 entry-bytes and result-bytes (all that its jobs have written towards the answer)
--   journal:UID:I         list    the job's entries
--   calls:UID:I           set     the uids of the job's model calls that its journal does not have yet
--   list:TENANT:STATUS    zset    "created:uid", for listing
--   lane:LANE             stream  open jobs, read through the group "workers"
--   returned:LANE         zset    jobs that came back, or were left for the worker that they prefer; they go first
--   prefixes              hash    the name of a prompt's prefix -> the worker that computed it; bounded, and expires
--   backlog               hash    lane -> jobs that nobody holds
--   served                hash    "priority:model:tenant" -> its weighted tokens, while any job is open;
--                                 "priority:model" -> the highest of these counters that has had its turn
--   paid                  hash    tenant -> when its rate limit will have paid for all that it has used
--   load                  hash    open jobs and their bytes, against the queue's bounds
--   results               stream  requests with no open job, for the aggregator
--   dead                  stream  the latest jobs that kept killing workers
--   deadlines, expiry     zset    uid -> when
--   kept                  zset    "uid size" of each finished request that is whole in Redis -> when it settled
--   kept-bytes            hash    total -> the sum of those sizes
--   moved                 hash    uid -> "pack start length status jobs created tenant id", once it is in the file store;
--                                 its work, if it has one, follows jobs directly
--   moved-names:TENANT    hash    id -> uid, for those; archive/prelude.lua lists the keys of packs
--   members               zset    service -> when its lease ends, by the clock below
--   about                 hash    service -> its Member record
--   names                 hash    service -> its name, percent-encoded
--   kinds                 hash    ready worker -> "fingerprint task:version:model... ", with - for no fingerprint
--   deaths                zset    the names of the latest ready workers whose leases ran out -> when; kept 5 minutes
--   held:MEMBER           hash    a worker's leases: "uid:i" -> "token journal-length alone"
--   tethered:MEMBER       set     the requests that end with this gateway
--   clock                 hash    time that stands still while Redis is out of reach
--   control               hash    controller (the one in charge), wanted (its advice), and the counts of moves
--   orders                hash    worker -> the controller's Order
--   drains                hash    worker -> 1 once it is told to drain, 0 once that is undone
--   totals                hash    "metric label=value..." -> all that has been counted
--   counted:MEMBER        string  the number of its latest addition to the totals, for a day
--   cards, vocabularies   hash    by model, and by digest
--   tasks                 hash    custom task -> its TaskCard
--   seen                  hash    model -> the latest heartbeat of a worker that ran or loaded it, by the clock above
--
-- Channels: inbox:MEMBER, wake for workers, cards for gateways, chores and webhooks for aggregators.
-- A message is lines of "kind uid index payload".

local P = KEYS[1]
local FORMAT = '1'
local call = redis.call

local cursor = 0
local function arg()
  cursor = cursor + 1
  return ARGV[cursor]
end
local function more() return cursor < #ARGV end

local function whole(number) return string.format('%.0f', number) end

local moment -- all that a script does happens at one time
local function now()
  if not moment then
    local time = call('TIME')
    moment = tonumber(time[1]) * 1000 + math.floor(tonumber(time[2]) / 1000)
  end
  return moment
end

local function age_of(entry) return math.max(0, now() - tonumber(string.match(entry, '^%d+'))) end

local function clock() return tonumber(call('HGET', P .. 'clock', 'time') or 0) end

local function renew(member, lease) call('ZADD', P .. 'members', whole(clock() + tonumber(lease)), member) end

local function controller()
  local member = call('HGET', P .. 'control', 'controller')
  return member and call('ZSCORE', P .. 'members', member) and member
end

local function count(key, field, change)
  if call('HINCRBY', P .. key, field, whole(change)) <= 0 then call('HDEL', P .. key, field) end
end

local function split(ref) return string.match(ref, '^(.*):(%d+)$') end

-- Low priority has bounds of its own, so that bulk work cannot fill the queue for everyone.
local function class_of(lane) return string.match(lane, '^%d+:low:') and 'bulk' or 'interactive' end

-- Tenants compete within a model and a priority. Returns the lane's two fields of "served", and its tenant.
local function account_of(lane)
  local priority, model, tenant = string.match(lane, '^%d+:([^:]*):[^:]*:[^:]*:([^:]*):[^:]*:([^:]*)$')
  if not priority then return '', '', '' end -- another format
  return priority .. ':' .. model .. ':' .. tenant, priority .. ':' .. model, tenant
end

-- Raises one field of "served" to another's value.
local function lift(field, to)
  local counters = call('HMGET', P .. 'served', field, to)
  if tonumber(counters[2] or 0) > tonumber(counters[1] or 0) then call('HSET', P .. 'served', field, counters[2]) end
end

-- So many jobs of a lane, and how their tenant stands: "lane jobs served milliseconds-owed".
local function waiting(lane, jobs)
  local account, _, tenant = account_of(lane)
  local paid = call('HGET', P .. 'paid', tenant)
  local owed = paid and math.max(0, tonumber(paid) - now()) or 0
  return table.concat({lane, jobs, call('HGET', P .. 'served', account) or '0', whole(owed)}, ' ')
end

local function fingerprint_of(member) return string.match(call('HGET', P .. 'kinds', member) or '', '^%w%S*') end

-- A lane's task, version and model, as "kinds" has them for each worker that takes its jobs.
local function work_of(lane) return ' ' .. (string.match(lane, '^%d+:[^:]*:([^:]*:[^:]*:[^:]*):') or '') .. ' ' end

-- The jobs that have come back to a lane, and that wait for a live worker with another fingerprint than this member's.
-- Returns them as a set, and their number.
local function reserved(lane, member)
  if call('EXISTS', P .. 'returned:' .. lane) == 0 then return {}, 0 end
  local work, own = work_of(lane), fingerprint_of(member)
  local others, kinds, refs, number = {}, call('HGETALL', P .. 'kinds'), {}, 0
  for i = 1, #kinds, 2 do
    local fingerprint = string.match(kinds[i + 1], '^%S*')
    local takes = string.find(kinds[i + 1], work, 1, true) and call('ZSCORE', P .. 'members', kinds[i])
    if takes and fingerprint ~= '-' and fingerprint ~= own then others[fingerprint] = true end
  end
  for _, ref in ipairs(next(others) and call('ZRANGE', P .. 'returned:' .. lane, 0, -1) or {}) do
    local uid, index = split(ref)
    if others[call('HGET', P .. 'jobs:' .. uid, 'maker:' .. index)] then refs[ref], number = true, number + 1 end
  end
  return refs, number
end

-- What waits for a worker. Given one, it leaves out what is reserved for others.
local function backlog(worker)
  local flat, rows = call('HGETALL', P .. 'backlog'), {}
  for i = 1, #flat, 2 do
    local jobs = tonumber(flat[i + 1]) - (worker and select(2, reserved(flat[i], worker)) or 0)
    if jobs > 0 then table.insert(rows, waiting(flat[i], whole(jobs))) end
  end
  return rows
end

local outbox, posted = {}, {}
local function post(channel, line)
  outbox[channel] = outbox[channel] or {}
  table.insert(outbox[channel], line)
end

-- Redis drops a subscriber whose buffer grows too large. So a notice beyond these sizes goes without its payload, which
-- the member then fetches.
local LARGEST_NOTICE, LARGEST_MESSAGE = 262144, 2097152

local function tell(members, kind, uid, index, payload)
  if not members then return end
  local told = {}
  for member in string.gmatch(members, '%S+') do
    if not told[member] then
      local total = (posted[member] or 0) + #payload
      local fits = #payload <= LARGEST_NOTICE and total <= LARGEST_MESSAGE
      if fits then posted[member] = total end
      post('inbox:' .. member, kind .. ' ' .. uid .. ' ' .. index .. ' ' .. (fits and payload or ''))
    end
    told[member] = true
  end
end

local tallies = {}
local function tally(series) tallies[series] = (tallies[series] or 0) + 1 end

-- Ends a script: one message a channel and one write a series, however many jobs it touched.
local function reply(value)
  for series, number in pairs(tallies) do call('HINCRBY', P .. 'totals', series, whole(number)) end
  for channel, lines in pairs(outbox) do call('PUBLISH', P .. channel, table.concat(lines, '\n')) end
  return value
end

