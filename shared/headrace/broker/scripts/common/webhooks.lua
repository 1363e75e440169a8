-- The callbacks that are owed. ID is a request's uid or a batch's id, and RECEIVER is "tenant:host:port".
--
--   webhook:ID                hash  status, attempts, error; while it is pending, also record, receiver, ending, time
--                                   and keep. A request's then stays for as long as the request, to say how it went.
--   webhooks:FORMAT:RECEIVER  zset  ID -> when it is next due, or when the attempt under way counts as lost
--   receivers:FORMAT          hash  each RECEIVER that is owed any -> about how many bytes they take

local RECEIVERS, CALLBACK_OVERHEAD = 'receivers:' .. FORMAT, 750

local function callbacks_of(receiver) return P .. 'webhooks:' .. FORMAT .. ':' .. receiver end

-- Queues a callback. `keep` is for how many milliseconds, at most, its outcome is of use.
local function owe_callback(id, receiver, record, ending, time, attempts, keep)
  call('HSET', P .. 'webhook:' .. id, 'status', 'pending', 'attempts', attempts, 'record', record,
    'receiver', receiver, 'ending', ending, 'time', time, 'keep', whole(keep))
  call('ZADD', callbacks_of(receiver), whole(now()), id)
  count(RECEIVERS, receiver, #record + CALLBACK_OVERHEAD)
  post('webhooks', '')
end

