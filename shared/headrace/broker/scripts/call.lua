-- Enqueues a model call that a custom task makes: a request with no name, which lasts only as long as the task's job.
-- The queue's bounds do not apply, or a full queue of tasks would wait for itself. Returns 0 if the lease has gone.
local member, ref, token = arg(), arg(), arg()
local uid, tenant, id, record, deadline = arg(), arg(), arg(), arg(), tonumber(arg())
if lease_of(member, ref) ~= token then return 0 end
local request = P .. 'request:' .. uid
if call('EXISTS', request) == 1 then return 1 end

local jobs, bytes = {}, 0
while more() do
  table.insert(jobs, {uid = uid, index = whole(#jobs), lane = arg(), payload = arg(), places = arg()})
  bytes = bytes + #jobs[#jobs].payload
end
call('HSET', request, 'format', FORMAT, 'record', record, 'tenant', tenant, 'id', id, 'status', 'queued',
  'jobs', whole(#jobs), 'open', whole(#jobs), 'caller', ref, 'waiting', member)
call('SADD', P .. 'calls:' .. ref, uid)
if deadline > 0 then call('ZADD', P .. 'deadlines', whole(now() + deadline), uid) end
enqueue(jobs, bytes)
return reply(1)
