-- The next requests that have no open job.
-- Returns {the last entry that stays, {entry, uid...}, {the record of each that it settled, rows apart}}.
local last, retention, most_bytes, too_large = arg(), arg(), tonumber(arg()), arg()
local ours, settled = {}, {}
local room = 4194304 -- for the answers of one pass; the one that fills it is the last

-- About how much a request's answer is made from. A worker with a higher bound, or none, may have written too much.
local function weigh(uid, jobs)
  local key, bytes = P .. 'jobs:' .. uid, 0
  for index = 0, jobs - 1 do bytes = bytes + call('HSTRLEN', key, 'result:' .. whole(index)) end
  bytes = math.max(bytes, tonumber(call('HGET', key, 'entry-bytes') or 0))
  if bytes <= most_bytes then return bytes end
  fail_whole(uid, too_large)
  return 0
end

for _, entry in ipairs(call('XRANGE', P .. 'results', last == '0' and '-' or '(' .. last, '+', 'COUNT', 64)) do
  local id, uid = entry[1], entry[2][2] == FORMAT and entry[2][4]
  local request = uid and call('HMGET', P .. 'request:' .. uid, 'jobs', 'format') or {}
  if request[2] == FORMAT then room = room - weigh(uid, tonumber(request[1])) end
  -- A lone job's result is the whole answer, so there is nothing to reassemble.
  local lone = retention ~= '' and request[1] == '1'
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
  if room <= 0 then break end
end
return reply({last, ours, settled})
