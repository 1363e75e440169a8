-- A page of the open batches, found by their background jobs: {cursor, {{id, status, rows left}...}}.
local scan, batches = call('ZSCAN', BACKGROUND, arg(), 'MATCH', 'advance_batch:*', 'COUNT', 1000), {}
for i = 1, #scan[2], 2 do
  local id = string.match(scan[2][i], ':(.*)$')
  local batch = call('HMGET', P .. 'batch:' .. id, 'status', 'ended', 'total', 'completed', 'failed')
  if batch[1] and not batch[2] then
    table.insert(batches, {id, batch[1], tonumber(batch[3] or 0) - tonumber(batch[4] or 0) - tonumber(batch[5] or 0)})
  end
end
return {scan[1], batches}
