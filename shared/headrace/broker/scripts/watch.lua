-- Returns a request's state, and from that moment tells the gateway what changes.
local uid, gateway, watch = arg(), arg(), arg()
local request = call('HMGET', P .. 'request:' .. uid, 'format', 'answer', watch, 'jobs')
if request[1] == FORMAT and not request[2] and not string.find(request[3] or '', gateway, 1, true) then
  local watchers = {gateway}
  for member in string.gmatch(request[3] or '', '%S+') do
    -- One that is not listening is dead, or will ask again once it has subscribed. Its lease says neither.
    if call('PUBSUB', 'NUMSUB', P .. 'inbox:' .. member)[2] > 0 then table.insert(watchers, member) end
  end
  call('HSET', P .. 'request:' .. uid, watch, table.concat(watchers, ' '))
  if watch == 'reading' and not request[3] then -- workers store tokens seldom until they hear of a reader
    for index = 0, tonumber(request[4]) - 1 do
      tell(call('HGET', P .. 'jobs:' .. uid, 'holder:' .. whole(index)) or nil, 'streamed', uid, whole(index), '')
    end
  end
end
return reply(describe(uid, watch == 'reading'))
