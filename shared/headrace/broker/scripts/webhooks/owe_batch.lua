-- Queues the callback of a batch that has ended, unless that has been done.
local id, receiver, record = arg(), arg(), arg()
local key = P .. 'batch:' .. id
local ending, status, attempts = unpack(call('HMGET', key, 'status', 'webhook', 'webhook_attempts'))
if ending and (status or 'pending') == 'pending' and call('EXISTS', P .. 'webhook:' .. id) == 0 then
  owe_callback(id, receiver, record, ending, call('HGET', key, ending .. '_at'), attempts or '0', 0)
end
return reply(1)
