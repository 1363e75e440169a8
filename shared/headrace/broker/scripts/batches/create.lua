-- Stores a batch, unless one already has its idempotency key. Returns {digest, batch}, or {} if its input is gone.
local id, tenant, name, digest, file, expires, window, record = arg(), arg(), arg(), arg(), arg(), arg(), arg(), arg()
local key = P .. 'batch:' .. id
name = name ~= '' and P .. 'batch-name:' .. tenant .. ':' .. name
local known, its_digest = string.match(name and call('GET', name) or '', '^(%S+) (%S+)$')
if known then return {its_digest, call('HGETALL', P .. 'batch:' .. known)} end

if call('EXISTS', key) == 0 then
  if call('HEXISTS', P .. 'file:' .. file, 'record') == 0 then return {} end
  count('file:' .. file, 'readers', 1)
  call('HSET', key, 'format', FORMAT, 'record', record, 'tenant', tenant, 'input', file, 'expires', expires,
    'window', window, 'status', 'validating')
  if name then
    call('SET', name, id .. ' ' .. digest)
    call('HSET', key, 'name', name)
  end
  call('ZADD', P .. 'batches:' .. tenant, 0, id)
  queue_background('advance_batch', id, AT_ONCE)
end
return reply({digest, call('HGETALL', key)})
