-- Put before the scripts for finished requests, after the general prelude.
--
-- A pack is a file in the file store that holds moved requests. It has a file's key and background job, so it is removed
-- as any file is, also if its writer dies.
--
--   file:answers-PACK  hash  format; readers (how many of its requests are left), uids (all that it had)
--   packs              zset  pack -> when its last request expires
--   packs-by-age       zset  pack -> when its last request settled
--   packs-to-rewrite   set   the packs that still have the bytes of a request that is no longer theirs

local function pack_file(pack) return 'answers-' .. pack end

-- Takes an entry of "kept" out of the memory budget.
local function unkeep(entry)
  if call('ZREM', P .. 'kept', entry) == 1 then count('kept-bytes', 'total', -tonumber(string.match(entry, '%d+$'))) end
end

-- Drops the keys of a request that is whole in Redis. Returns its tenant, id, status, place in its list, and jobs.
local function drop_keys(uid)
  local request = call('HMGET', P .. 'request:' .. uid, 'tenant', 'id', 'status', 'listed', 'jobs', 'size')
  call('DEL', P .. 'request:' .. uid, P .. 'cancel:' .. uid, P .. 'name:' .. request[1] .. ':' .. request[2])
  call('ZREM', P .. 'expiry', uid)
  if request[6] then unkeep(uid .. ' ' .. request[6]) end
  drop_claims(uid)
  return request[1], request[2], request[3], request[4], request[5]
end

local function discard_pack(pack)
  call('ZREM', P .. 'packs', pack)
  call('ZREM', P .. 'packs-by-age', pack)
  call('SREM', P .. 'packs-to-rewrite', pack)
  wake_background('discard_file:' .. pack_file(pack))
end

local function leave_pack(pack)
  local file = 'file:' .. pack_file(pack)
  count(file, 'readers', -1)
  if call('HEXISTS', P .. file, 'readers') == 0 then return discard_pack(pack) end
  call('SADD', P .. 'packs-to-rewrite', pack)
end

-- The requests that are still a pack's, in the order of their bytes: {{uid, what moved() gives}...}.
local function requests_in(pack)
  local found = {}
  for uid in string.gmatch(call('HGET', P .. 'file:' .. pack_file(pack), 'uids') or '', '%S+') do
    local it = moved(uid)
    if it and it.pack == pack then table.insert(found, {uid, it}) end
  end
  return found
end

-- Deletes a finished request, wherever it is. A callback that it is still owed stays.
local function delete(uid)
  if call('HEXISTS', P .. 'webhook:' .. uid, 'record') == 0 then call('DEL', P .. 'webhook:' .. uid) end
  local it = moved(uid)
  if it then
    call('ZREM', P .. 'list:' .. it.tenant .. ':' .. it.status, it.listed)
    call('HDEL', P .. 'moved-names:' .. it.tenant, it.id)
    call('HDEL', P .. 'moved', uid)
    leave_pack(it.pack)
  else
    local tenant, _, status, listed = drop_keys(uid)
    call('ZREM', P .. 'list:' .. tenant .. ':' .. status, listed)
  end
end

-- Of a finished request's fields only its trails can change, and only by growing.
local function trail_bytes(uid)
  local key, bytes = P .. 'request:' .. uid, 0
  for _, field in ipairs(call('HKEYS', key)) do
    if string.sub(field, 1, 6) == 'trail:' then bytes = bytes + call('HSTRLEN', key, field) end
  end
  return bytes
end

