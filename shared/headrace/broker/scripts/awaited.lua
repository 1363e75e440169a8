-- The lanes on which these requests, and this batch's rows, have jobs that nobody holds.
-- Returns {{uid, lane, the index of its first such job, 1 if no worker has ever taken that job}...}.
local batch = arg()
local uids = batch ~= '' and call('SMEMBERS', P .. 'open:' .. batch) or {}
while more() do table.insert(uids, arg()) end

local rows = {}
for _, uid in ipairs(uids) do
  local request, found = call('HMGET', P .. 'request:' .. uid, 'format', 'jobs'), {}
  for index = 0, request[1] == FORMAT and tonumber(request[2]) - 1 or -1 do
    local lane = place_of(uid, whole(index))
    if lane and not found[lane] and call('HEXISTS', P .. 'jobs:' .. uid, 'holder:' .. whole(index)) == 0 then
      found[lane] = true
      local returned = call('ZSCORE', P .. 'returned:' .. lane, uid .. ':' .. whole(index))
      table.insert(rows, {uid, lane, index, returned and 0 or 1})
    end
  end
end
return rows
