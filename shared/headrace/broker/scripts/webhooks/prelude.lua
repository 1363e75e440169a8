-- Put before the scripts for webhooks, after the general prelude. common/webhooks.lua lists their keys.

-- Records an attempt, and either sets when the next is due or takes the callback out of its queue.
local function record_attempt(id, status, attempts, reason, pause)
  local key, batch = P .. 'webhook:' .. id, P .. 'batch:' .. id
  local record, receiver, before, keep = unpack(call('HMGET', key, 'record', 'receiver', 'attempts', 'keep'))
  if not record or (status == 'pending' and tonumber(attempts) <= tonumber(before)) then return end -- a repeat
  call('HSET', key, 'status', status, 'attempts', attempts, 'error', reason)
  if call('EXISTS', batch) == 1 then
    call('HSET', batch, 'webhook', status, 'webhook_attempts', attempts, 'webhook_error', reason)
  end
  if status == 'pending' then return call('ZADD', callbacks_of(receiver), whole(now() + pause), id) end

  call('ZREM', callbacks_of(receiver), id)
  count(RECEIVERS, receiver, -(#record + CALLBACK_OVERHEAD))
  call('DEL', key) -- a hash that once held a long value stays large, so the outcome gets a new one
  if call('EXISTS', P .. 'request:' .. id) == 1 or moved(id) then
    call('HSET', key, 'status', status, 'attempts', attempts, 'error', reason)
    call('PEXPIRE', key, keep) -- it goes with its request, unless an earlier release deletes that
  end
end

