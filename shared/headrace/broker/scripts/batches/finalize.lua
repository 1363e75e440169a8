-- Marks a batch as finalizing, once every row that ran is stored. Returns {the batch, its slices, its parts}.
local id = arg()
local key = P .. 'batch:' .. id
if call('HGET', key, 'status') == 'in_progress' then enter(key, 'finalizing') end
return {call('HGETALL', key), call('LRANGE', P .. 'slices:' .. id, 0, -1), call('LRANGE', P .. 'parts:' .. id, 0, -1)}
