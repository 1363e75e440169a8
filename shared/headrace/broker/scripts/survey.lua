-- The queue at a glance: {{{lane, waiting, open, age}...}, load, count of dead letters, the latest of them}.
local lanes, seen = {}, {}
local function add(lane)
  if seen[lane] then return end
  seen[lane] = true
  local stream = P .. 'lane:' .. lane
  local oldest = call('XRANGE', stream, '-', '+', 'COUNT', 1)[1]
  local age = oldest and age_of(oldest[1]) or 0
  table.insert(lanes, {lane, tonumber(call('HGET', P .. 'backlog', lane) or 0), call('XLEN', stream), age})
end
for _, lane in ipairs(call('HKEYS', P .. 'backlog')) do add(lane) end
for _, member in ipairs(call('ZRANGE', P .. 'members', 0, -1)) do
  for _, ref in ipairs(call('HKEYS', P .. 'held:' .. member)) do
    local lane = place_of(split(ref))
    if lane then add(lane) end
  end
end
return {lanes, call('HGETALL', P .. 'load'), call('XLEN', P .. 'dead'),
  call('XREVRANGE', P .. 'dead', '+', '-', 'COUNT', arg())}
