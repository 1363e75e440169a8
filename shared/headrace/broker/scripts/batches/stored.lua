-- Drops rows that are now in a part. Of two aggregators that stored the same rows, only the first counts.
local id, slice, parts, rows, name = arg(), arg(), tonumber(arg()), tonumber(arg()), arg()
local key, finished = P .. 'batch:' .. id, P .. 'finished:' .. id .. ':' .. slice
if call('LLEN', P .. 'parts:' .. id) ~= parts or call('LLEN', finished) < rows then return 0 end
call('RPUSH', P .. 'parts:' .. id, slice .. ' ' .. name)
call('LTRIM', finished, whole(rows), -1)
call('ZINCRBY', P .. 'unstored:' .. id, whole(-rows), slice)
if call('EXISTS', finished) == 0 then call('ZREM', P .. 'unstored:' .. id, slice) end
call('HINCRBY', key, 'stored', whole(rows))
while more() do call('HINCRBY', key, arg(), arg()) end
return 1
