-- Records an aggregator's finished attempts, renews its leases on those under way, and leases it callbacks that are
-- due. Returns {{id, receiver, record, ending, time, attempts}...}.
local lease, most_each, room = tonumber(arg()), tonumber(arg()), tonumber(arg())
local lease_end = whole(now() + lease)

for _ = 1, tonumber(arg()) do record_attempt(arg(), arg(), arg(), arg(), tonumber(arg())) end

local busy = {}
while more() do
  local id, receiver = arg(), arg()
  local ends = tonumber(call('ZSCORE', callbacks_of(receiver), id) or math.huge)
  if ends < now() + lease / 2 then call('ZADD', callbacks_of(receiver), lease_end, id) end
  busy[receiver], room = (busy[receiver] or 0) + 1, room - 1
end

local taken = {}
for _, receiver in ipairs(call('HKEYS', P .. RECEIVERS)) do
  -- A receiver with no attempt under way always gets one, so slow ones that fill the room cannot stop it.
  local wanted = math.max(math.min(most_each - (busy[receiver] or 0), room), busy[receiver] and 0 or 1)
  local queue = callbacks_of(receiver)
  for _, id in ipairs(wanted > 0 and call('ZRANGEBYSCORE', queue, 0, whole(now()), 'LIMIT', 0, whole(wanted)) or {}) do
    local it = call('HMGET', P .. 'webhook:' .. id, 'record', 'ending', 'time', 'attempts')
    if it[1] then
      call('ZADD', queue, lease_end, id)
      table.insert(taken, {id, receiver, unpack(it)})
      room = room - 1
    else
      call('ZREM', queue, id) -- someone has deleted its key
    end
  end
  if call('EXISTS', queue) == 0 then call('HDEL', P .. RECEIVERS, receiver) end
end
return taken
