-- Deletes a finished request. Returns "deleted", or why not: "open", "settling" or "foreign" (of another format).
local uid = arg()
local key = P .. 'request:' .. uid
local request = call('HMGET', key, 'format', 'open')
if request[1] then
  if request[1] ~= FORMAT then return 'foreign' end
  if call('HEXISTS', key, 'answer') == 0 then return request[2] == '0' and 'settling' or 'open' end
end
if request[1] or moved(uid) then delete(uid) end
return reply('deleted')
