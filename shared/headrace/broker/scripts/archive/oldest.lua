-- The oldest finished requests, a pack's worth.
-- Returns {settled, expires, {{uid, trail bytes, cancellation, fields}...}}, with the times of the last.
local span = tonumber(arg())
local MOST_REQUESTS, MOST_BYTES = 256, 4194304

local requests, bytes, settled, first, last = {}, 0, nil, math.huge, 0
for _, entry in ipairs(call('ZRANGE', P .. 'kept', 0, MOST_REQUESTS - 1)) do
  local uid, size = string.match(entry, '^(%S+) (%d+)$')
  local expires = tonumber(call('ZSCORE', P .. 'expiry', uid) or '')
  if expires then
    -- A pack's requests expire together, so none may wait long for the others.
    local apart = math.max(last, expires) - math.min(first, expires) > span
    bytes = bytes + tonumber(size)
    if requests[1] and (bytes > MOST_BYTES or apart) then break end
    settled, first, last = call('ZSCORE', P .. 'kept', entry), math.min(first, expires), math.max(last, expires)
    local cancellation = call('GET', P .. 'cancel:' .. uid) or ''
    table.insert(requests, {uid, trail_bytes(uid), cancellation, call('HGETALL', P .. 'request:' .. uid)})
  else
    unkeep(entry)
  end
end
return requests[1] and {settled, whole(last), requests} or {}
