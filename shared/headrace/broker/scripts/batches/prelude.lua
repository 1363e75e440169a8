-- Put before the scripts for files and batches, after the general prelude.
--
--   file:ID                hash    format, then record, tenant, purpose and expires; readers (batches that need it)
--   files:TENANT[:PURPOSE] zset    ids, which sort by age
--   shared:CONTENTS        string  the name of a whole media file with this tenant and hash
--   claimants:NAME         zset    the requests that need a media file -> when to see whether they still exist
--   claims:UID             set     the media files that a request needs
--   batch:ID               hash    format, record, and the fields of `Progress`
--   batches:TENANT         zset    ids, which sort by age
--   batch-name:TENANT:KEY  string  "id digest", for an Idempotency-Key
--   slices:ID              list    where each slice of rows lies in the input file
--   open:ID                set     the rows in the queue; each is a request with no name
--   unfinished:ID          hash    slice -> its rows that have not finished
--   finished:ID:SLICE      list    finished rows, until they are in a part of the output
--   unstored:ID            zset    slice -> its rows in that list, plus WHOLE_SLICE once no more will come
--   parts:ID               list    the parts in the file store: "slice name"
--   chores:FORMAT          zset    arq's queue of background jobs: "function:id" -> when it is due
--   arq:*                          arq's own: each background job's record, tries and lock
--
-- A background job is queued by the script that makes it necessary, so none is ever lost between the two.

local function queue_background(name, id, due)
  local job = name .. ':' .. id
  call('SET', P .. 'arq:job:' .. job, '{"f":"' .. name .. '","a":["' .. id .. '"],"k":{},"t":null,"et":0}')
  call('ZADD', BACKGROUND, due, job)
  if due == AT_ONCE then post('chores', '') end
end

-- Schedules a file's removal before its bytes are written, in case the writer dies. Reads two arguments.
local function reserve_file()
  local id, timeout = arg(), tonumber(arg())
  local fresh = call('HSETNX', P .. 'file:' .. id, 'format', FORMAT) == 1
  if fresh then queue_background('discard_file', id, whole(now() + timeout)) end
  return 1
end

local function reserved(id) return call('HGET', P .. 'file:' .. id, 'format') == FORMAT end

-- Lists a file for its tenant until it expires. Reads five arguments.
local function add_file()
  local id, tenant, purpose, expires, record = arg(), arg(), arg(), arg(), arg()
  call('HSET', P .. 'file:' .. id, 'record', record, 'tenant', tenant, 'purpose', purpose, 'expires', expires)
  call('ZADD', P .. 'files:' .. tenant, 0, id)
  call('ZADD', P .. 'files:' .. tenant .. ':' .. purpose, 0, id)
  queue_background('discard_file', id, expires)
end

-- Hides a file from clients. Its bytes stay until no batch reads them.
local function withdraw_file(id)
  local file = call('HMGET', P .. 'file:' .. id, 'record', 'tenant', 'purpose')
  if not file[1] then return end
  call('ZREM', P .. 'files:' .. file[2], id)
  call('ZREM', P .. 'files:' .. file[2] .. ':' .. file[3], id)
  call('HDEL', P .. 'file:' .. id, 'record', 'expires')
end

-- Whether a batch can still be cancelled or expire: it has not been stopped, and has rows left to answer.
local function undecided(key)
  local batch = call('HMGET', key, 'status', 'stop', 'total', 'completed', 'failed')
  if batch[2] or (batch[1] ~= 'validating' and batch[1] ~= 'in_progress') then return false end
  return not batch[3] or tonumber(batch[4] or 0) + tonumber(batch[5] or 0) < tonumber(batch[3])
end

local function enter(key, status) call('HSET', key, 'status', status, status .. '_at', whole(now())) end

