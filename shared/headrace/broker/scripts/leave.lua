-- A service that stops on purpose: its jobs go back at once, and nothing is held against them.
local member = arg()
add_counts(member)
for _, ref in ipairs(call('HKEYS', P .. 'held:' .. member)) do release(member, ref) end
forget(member)
return reply(1)
