local id = arg()
local key = P .. 'batch:' .. id
if undecided(key) then
  call('HSET', key, 'stop', 'cancelled')
  enter(key, 'cancelling')
  wake_background('advance_batch:' .. id)
end
return reply(call('HGETALL', key))
