-- Returns 1 once a file's bytes can go. Otherwise its background job waits for the expiry, or the last reader's end.
local id, A_DAY = arg(), 86400000
local file = call('HMGET', P .. 'file:' .. id, 'expires', 'readers')
if file[1] and tonumber(file[1]) > now() then
  call('ZADD', BACKGROUND, 'XX', file[1], 'discard_file:' .. id)
  return 0
end
withdraw_file(id)
if file[2] then
  call('ZADD', BACKGROUND, 'XX', whole(now() + A_DAY), 'discard_file:' .. id)
  return 0
end
call('DEL', P .. 'file:' .. id)
return 1
