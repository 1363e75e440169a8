-- The next requests that have no open job.
-- Returns {the last entry that stays, {entry, uid...}, {the record of each that it settled, rows apart}}.
local last, retention = arg(), arg()
local ours, settled = {}, {}
for _, entry in ipairs(call('XRANGE', P .. 'results', last == '0' and '-' or '(' .. last, '+', 'COUNT', 64)) do
  local id, uid = entry[1], entry[2][2] == FORMAT and entry[2][4]
  -- A lone job's result is the whole answer, so there is nothing to reassemble.
  local lone = uid and retention ~= '' and call('HGET', P .. 'request:' .. uid, 'jobs') == '1'
  local result = lone and call('HGET', P .. 'jobs:' .. uid, 'result:0')
  if result and settle(uid, 'completed', result, tonumber(retention)) then
    call('XDEL', P .. 'results', id)
    local record = call('HGET', P .. 'request:' .. uid, 'record') -- a row's has gone
    if record then table.insert(settled, record) end
  else
    last = id
    if uid then
      table.insert(ours, id)
      table.insert(ours, uid)
    end
  end
end
return reply({last, ours, settled})
