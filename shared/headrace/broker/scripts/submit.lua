-- Enqueues a whole request or none of it. Returns {verdict, ...}.
local uid, tenant, id, digest, record, work = arg(), arg(), arg(), arg(), arg(), arg()
local gateway, watch, tethered, lease = arg(), arg(), arg() == '1', arg()
local deadline, max_jobs, max_bytes = tonumber(arg()), tonumber(arg()), tonumber(arg())
local input, prefixes = arg(), arg()
local receiver, callback, max_owed = arg(), arg(), tonumber(arg())

-- An id may hold colons, but a tenant cannot, so no two pairs make the same key.
local name = P .. 'name:' .. tenant .. ':' .. id
local known = uid_named(tenant, id)
if known then
  if moved(known) then return {'moved'} end
  if call('HGET', P .. 'request:' .. known, 'digest') ~= digest then return {'conflict'} end
  return {'known', known}
end

local jobs, bytes = {}, 0
while more() do
  local job = {uid = uid, index = whole(#jobs), lane = arg(), payload = arg(), places = arg()}
  table.insert(jobs, job)
  bytes = bytes + #job.payload
end
-- These, which can repeat much of a body, count against the bounds while the first job is open.
local kept = #input + #record + #callback
jobs[1].size, bytes = #jobs[1].payload + kept, bytes + kept
local class = class_of(jobs[1].lane)
local load = call('HMGET', P .. 'load', class .. ':jobs', class .. ':bytes')
local open_jobs, open_bytes = tonumber(load[1] or 0), tonumber(load[2] or 0)
if open_jobs + #jobs > max_jobs then return {'full', 'jobs', open_jobs, #jobs} end
if open_bytes + bytes > max_bytes then return {'full', 'bytes', open_bytes, bytes} end
-- A receiver that is down must not fill Redis for everyone.
if callback ~= '' and tonumber(call('HGET', P .. RECEIVERS, receiver) or 0) > max_owed then
  return {'owing', call('ZCARD', callbacks_of(receiver))}
end

local request, time = P .. 'request:' .. uid, call('TIME')
local listed = string.format('%011d%06d:%s', tonumber(time[1]), tonumber(time[2]), uid)
call('SET', name, uid)
call('HSET', request, 'format', FORMAT, 'record', record, 'tenant', tenant, 'id', id, 'digest', digest,
  'listed', listed, 'work', work, 'jobs', whole(#jobs), 'open', whole(#jobs))
if input ~= '' then call('HSET', request, 'input', input) end
if callback ~= '' then call('HSET', request, 'receiver', receiver, 'callback', callback) end
set_status(uid, 'queued')
if watch ~= '' then call('HSET', request, watch, gateway) end
if tethered then
  call('HSET', request, 'tether', gateway)
  call('SADD', P .. 'tethered:' .. gateway, uid)
  renew(gateway, lease)
end
if deadline > 0 then call('ZADD', P .. 'deadlines', whole(now() + deadline), uid) end

enqueue(jobs, bytes)
follow_prefix(jobs[1], prefixes)
return reply({'known', uid})
