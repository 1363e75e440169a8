-- Enqueues a batch's next rows, all of one slice. Returns 0 if the queue has no room for them.
local id, fed, slice, slice_rows, last = arg(), arg(), arg(), arg(), arg() == '1'
local widest, max_jobs, max_bytes = tonumber(arg()), tonumber(arg()), tonumber(arg())
local key = P .. 'batch:' .. id
local batch = call('HMGET', key, 'status', 'stop', 'fed', 'tenant', 'window')
if batch[1] ~= 'in_progress' or batch[2] or (batch[3] or '0') ~= fed then return 1 end

local rows, jobs, bytes = {}, {}, 0
while more() do
  local row = {uid = arg(), id = arg(), record = arg(), deadline = tonumber(arg()), jobs = tonumber(arg())}
  table.insert(rows, row)
  for index = 0, row.jobs - 1 do
    table.insert(jobs, {uid = row.uid, index = whole(index), lane = arg(), payload = arg(), places = arg()})
    bytes = bytes + #jobs[#jobs].payload
  end
end
-- An empty queue takes anything, or rows larger than its bounds would wait for ever.
local load = call('HMGET', P .. 'load', 'bulk:jobs', 'bulk:bytes')
if load[1] and (tonumber(load[1]) + #jobs > max_jobs or tonumber(load[2]) + bytes > max_bytes) then return 0 end

-- The window widens only while workers come near to running dry, so a later batch never waits behind much of this one.
local window = tonumber(batch[5])
if jobs[1] and tonumber(call('HGET', P .. 'backlog', jobs[1].lane) or 0) < window / 2 then window = 2 * window end
call('HSET', key, 'window', whole(math.min(window, widest)))
call('HINCRBY', key, 'fed', whole(#rows))
call('HINCRBY', key, 'open', whole(#jobs))
if last then call('HINCRBY', key, 'slice', 1) end
call('HSETNX', P .. 'unfinished:' .. id, slice, slice_rows)

for _, row in ipairs(rows) do
  if row.jobs == 0 then
    tally('requests origin=batch status=failed')
    finish_row(id, slice, 'refused', row.record)
  else
    call('HSET', P .. 'request:' .. row.uid, 'format', FORMAT, 'record', row.record, 'tenant', batch[4], 'id', row.id,
      'status', 'queued', 'jobs', whole(row.jobs), 'open', whole(row.jobs), 'batch', id, 'slice', slice)
    call('SADD', P .. 'open:' .. id, row.uid)
    if row.deadline > 0 then call('ZADD', P .. 'deadlines', whole(now() + row.deadline), row.uid) end
  end
end
if jobs[1] then enqueue(jobs, bytes) end
return reply(1)
