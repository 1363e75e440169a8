-- Points requests to the pack that has just been written, from Redis or from an earlier pack. It leaves out those that
-- have been deleted, moved or changed since they were read.
local pack, source, settled, expires = arg(), arg(), arg(), arg()
local file = P .. 'file:' .. pack_file(pack)
local reserved = call('HMGET', file, 'format', 'uids')
if not reserved[1] or reserved[2] then return 0 end -- the file is being removed, or this is a repeat

local uids, offered = {}, 0
while more() do
  local uid, trails, start, length = arg(), tonumber(arg()), arg(), arg()
  local it, rest = moved(uid), nil
  if it and it.pack == source then
    rest = it.rest
    leave_pack(source)
  elseif source == '' and call('EXISTS', P .. 'request:' .. uid) == 1 and trail_bytes(uid) == trails then
    local work = call('HGET', P .. 'request:' .. uid, 'work') or ''
    local tenant, id, status, listed, jobs = drop_keys(uid)
    rest = table.concat({string.sub(status, 1, 1), jobs .. work, string.match(listed, '^%d+'), tenant, id}, ' ')
    call('HSET', P .. 'moved-names:' .. tenant, id, uid)
  end
  if rest then
    call('HSET', P .. 'moved', uid, table.concat({pack, start, length, rest}, ' '))
    table.insert(uids, uid)
  end
  offered = offered + 1
end

call('HSET', file, 'uids', table.concat(uids, ' '))
if #uids == 0 then
  discard_pack(pack)
else
  call('HSET', file, 'readers', whole(#uids))
  call('ZADD', P .. 'packs', expires, pack)
  call('ZADD', P .. 'packs-by-age', settled, pack)
  if #uids < offered then call('SADD', P .. 'packs-to-rewrite', pack) end
end
return reply(#uids)
