-- Begins a step of a batch's background job. The job is put to sleep here, so that any later event wakes it again.
-- Returns {the batch, the next slice to feed, {the slice to store, its score}, whether rows are left to abort}.
local id, rest, ABORTS = arg(), tonumber(arg()), 128
local key, time = P .. 'batch:' .. id, now()
local batch = call('HMGET', key, 'status', 'stop', 'expires', 'slice')
if not batch[1] then return {} end

local stop, expires = batch[2], tonumber(batch[3])
if expires > time then rest = math.min(rest, expires - time) end
call('ZADD', BACKGROUND, 'XX', whole(time + rest), 'advance_batch:' .. id)
if expires <= time and undecided(key) then
  stop = 'expired'
  call('HSET', key, 'stop', stop)
end
local open = stop and call('SRANDMEMBER', P .. 'open:' .. id, ABORTS) or {}
for _, uid in ipairs(open) do
  cancel(uid, 'aborted')
  call('SREM', P .. 'open:' .. id, uid)
end
return reply({call('HGETALL', key), call('LINDEX', P .. 'slices:' .. id, batch[4] or 0) or '',
  call('ZREVRANGE', P .. 'unstored:' .. id, 0, 0, 'WITHSCORES'), #open == ABORTS and 1 or 0})
