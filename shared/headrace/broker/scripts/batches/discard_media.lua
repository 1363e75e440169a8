-- Returns 1 once no request claims a media file, and stops sharing it. A claim lapses if its request never came.
local contents, name, A_DAY = arg(), arg(), 86400000
local claimants = P .. 'claimants:' .. name
for _, uid in ipairs(call('ZRANGEBYSCORE', claimants, '-inf', whole(now()), 'LIMIT', 0, 256)) do
  if call('EXISTS', P .. 'request:' .. uid) == 1 then
    call('ZADD', claimants, whole(now() + A_DAY), uid)
  else
    call('ZREM', claimants, uid)
    call('SREM', P .. 'claims:' .. uid, name)
  end
end
local soonest = call('ZRANGE', claimants, 0, 0, 'WITHSCORES')[2]
if soonest then
  call('ZADD', BACKGROUND, 'XX', soonest, 'discard_media:' .. name)
  return 0
end
if call('GET', P .. 'shared:' .. contents) == name then call('DEL', P .. 'shared:' .. contents) end
return 1
