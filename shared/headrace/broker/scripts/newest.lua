-- The newest requests or batches of several lists, whose entries all sort by age.
-- Returns {{place, tenant, id, status, jobs, work}...} for requests, and the hashes of batches.
local kind, before, limit = arg(), arg(), tonumber(arg())
local from, to, places = before == '' and '+' or '(' .. before, '-', {}
while more() do
  local found = call('ZREVRANGEBYLEX', P .. arg(), from, to, 'LIMIT', 0, whole(limit))
  if #found > 0 then
    for _, place in ipairs(found) do table.insert(places, place) end
    table.sort(places, function(a, b) return a > b end)
    for i = #places, limit + 1, -1 do places[i] = nil end
    if places[limit] then to = '(' .. places[limit] end -- the other lists matter only for what is newer
  end
end
local page = {}
for i, place in ipairs(places) do
  if kind == 'batch' then
    page[i] = call('HGETALL', P .. 'batch:' .. place)
  else
    local uid = string.match(place, ':(.*)$')
    local request = call('HMGET', P .. 'request:' .. uid, 'tenant', 'id', 'status', 'jobs', 'work')
    local it = not request[1] and moved(uid)
    if it then request = {it.tenant, it.id, it.status, it.jobs, it.work} end
    page[i] = {place, request[1], request[2], request[3], request[4], request[5] or ''}
  end
end
return page
