-- Passes a lease to the worker that asks, if the journal is as long as its holder said when it stopped.
-- A holder that gave up waiting and went on has made it longer; one that goes on later is refused its writes.
-- Returns the lease in a list, as take.lua does, or {}.
local member, token, lease, kind = arg(), arg(), arg(), arg()
local holder, ref, old_token, length = arg(), arg(), arg(), tonumber(arg())
local uid, index = split(ref)
if lease_of(member, ref) ~= token then -- or else this is a repeat
  local held_with, began_at, alone = lease_of(holder, ref)
  if held_with ~= old_token or alone or call('LLEN', P .. 'journal:' .. ref) ~= length then return {} end
  if length > began_at then call('HDEL', P .. 'jobs:' .. uid, 'stalls:' .. index, 'tries:' .. index) end
  call('HDEL', P .. 'held:' .. holder, ref)
  call('HSET', P .. 'held:' .. member, ref, token .. ' ' .. whole(length) .. ' 0')
  call('HSET', P .. 'jobs:' .. uid, 'holder:' .. index, member)
  call('HINCRBY', P .. 'control', kind, 1)
  if kind == 'handover' then leave_prefix(uid, index, holder) end -- the next turn needs a prefill worker again
  note(uid, 'moved', index, member)
  renew(member, lease)
end
local lane, entry = place_of(uid, index)
local payload = call('XRANGE', P .. 'lane:' .. lane, entry, entry)[1][2][4]
return {{ref, lane, 0, payload, call('LRANGE', P .. 'journal:' .. ref, 0, -1), age_of(entry), 0, is_streamed(uid)}}
