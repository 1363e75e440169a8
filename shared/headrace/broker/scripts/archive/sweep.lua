-- Ends requests that are past their deadline, and deletes those past their retention: the one that they settled with,
-- or the one given. Returns how many it handled.
local limit, retention, handled = tonumber(arg()), tonumber(arg()), 0

-- Requests of another format keep their place, so the search starts behind those seen.
local function due(key, time, handle)
  local skipped = 0
  while handled < limit do
    local entry = call('ZRANGEBYSCORE', P .. key, '-inf', whole(time), 'LIMIT', whole(skipped), 1)[1]
    if not entry then return end
    local uid = string.match(entry, '^%S+')
    local format = call('HGET', P .. 'request:' .. uid, 'format')
    if format and format ~= FORMAT then
      skipped = skipped + 1
    else
      if format then handle(uid) end
      if key == 'kept' then unkeep(entry) else call('ZREM', P .. key, entry) end
      handled = handled + 1
    end
  end
end

local function due_packs(key, time)
  while handled < limit do
    local pack = call('ZRANGEBYSCORE', P .. key, '-inf', whole(time), 'LIMIT', 0, 1)[1]
    if not pack then return end
    for _, request in ipairs(requests_in(pack)) do
      delete(request[1])
      handled = handled + 1
    end
    discard_pack(pack)
  end
end

due('deadlines', now(), function(uid) cancel(uid, 'expired') end)
due('expiry', now(), delete)
due_packs('packs', now())
if retention then
  due_packs('packs-by-age', now() - retention)
  due('kept', now() - retention, delete)
end
return reply(handled)
