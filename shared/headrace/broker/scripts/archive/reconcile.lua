-- Brings "kept" into line with what the aggregators of an earlier release, which know only "expiry", settle and delete.
-- It does a page at a time, and returns the cursor to go on from, or 0.
local cursor, thorough, PAGE = arg(), arg() == '1', 500

for _, entry in ipairs(call('ZRANGE', P .. 'kept', 0, PAGE - 1)) do
  if call('EXISTS', P .. 'request:' .. string.match(entry, '^%S+')) == 1 then break end
  unkeep(entry)
end
if cursor == '0' and not thorough and call('ZCARD', P .. 'expiry') <= call('ZCARD', P .. 'kept') then return '0' end

local scan = call('ZSCAN', P .. 'expiry', cursor, 'COUNT', PAGE)
for i = 1, #scan[2], 2 do
  local uid = scan[2][i]
  local request = call('HMGET', P .. 'request:' .. uid, 'format', 'size', 'timeline')
  if request[1] == FORMAT and not request[2] then
    keep(uid, string.match(request[3] or '', '(%d+) %a+  \n$') or whole(now())) -- the last line is its settling
  end
end
return scan[1]
