-- Gives a batch its last status and its files. Returns 0 if it had ended with other files.
local id, status, problem, retention, notify = arg(), arg(), arg(), tonumber(arg()), arg() == '1'
local output, errors, stopped = arg(), arg(), arg()
local key = P .. 'batch:' .. id
local batch = call('HMGET', key, 'input', 'ended', 'output', 'errors', 'total', 'fed')
if not batch[1] or batch[2] then return batch[3] == output and batch[4] == errors and 1 or 0 end
if (output ~= '' and not reserved(output)) or (errors ~= '' and not reserved(errors)) then return 0 end

while more() do add_file() end
call('HSET', key, 'ended', 1, 'output', output, 'errors', errors, 'problem', problem)
call('HINCRBY', key, 'failed', whole(tonumber(batch[5] or 0) - tonumber(batch[6] or 0)))
if stopped ~= '' then call('HSET', key, 'stopped', stopped) end
enter(key, status)
for _, slice in ipairs(call('ZRANGE', P .. 'unstored:' .. id, 0, -1)) do
  call('DEL', P .. 'finished:' .. id .. ':' .. slice)
end
for _, kind in ipairs({'slices', 'open', 'unfinished', 'unstored', 'parts'}) do call('DEL', P .. kind .. ':' .. id) end
count('file:' .. batch[1], 'readers', -1)
wake_background('discard_file:' .. batch[1])
if notify then queue_background('send_webhook', id, AT_ONCE) end
queue_background('forget_batch', id, whole(now() + retention))
return reply(1)
