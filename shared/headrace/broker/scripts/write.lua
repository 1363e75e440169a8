-- Appends to journals and stores results, failures or next stages, for many jobs at once.
-- Returns for each job 0 if it was refused, 1 if it was stored, or 2 if it was stored and a client is reading it.
local member, most_bytes, too_large = arg(), tonumber(arg()), arg()
local verdicts, bills = {}, {}

-- Results repeat the text of journals, so the two have a sum each. Either sum is at most the size of the answer.
local function outgrows(uid, sum, bytes)
  return bytes > 0 and call('HINCRBY', P .. 'jobs:' .. uid, sum, whole(bytes)) > most_bytes
end

while more() do
  local ref, token, start, kind, ending, entries = arg(), arg(), tonumber(arg()), arg(), arg(), {}
  local lane, served, owed = string.match(arg(), '^(%S+) (%S+) (%S+)$')
  for i = 1, tonumber(arg()) do entries[i] = {shown = tonumber(arg()), ending = arg(), payload = arg()} end
  -- `shown` is -1 for a hidden entry. Only a custom task's entries have an `ending`; see `ending_of` in custom.py.

  local journal = P .. 'journal:' .. ref
  local length = call('LLEN', journal)
  -- A journal shorter than the worker believes has lost entries in a failover: the job must start again from it.
  local held_with, began_at = lease_of(member, ref)
  local accepted = held_with == token and length >= start
  local uid, index = split(ref)
  if accepted then
    local shown = 0
    for i = length - start + 1, #entries do shown = shown + math.max(entries[i].shown, 0) end
    if kind == 'unstorable' or outgrows(uid, 'entry-bytes', shown)
      or (kind == 'result' and outgrows(uid, 'result-bytes', #ending)) then
      fail_whole(uid, kind == 'unstorable' and ending or too_large)
      accepted = false
    end
  end
  local readers
  if accepted then
    if length == start then -- or else this is a repeat
      local bill = bills[lane] or {0, 0}
      bills[lane] = {bill[1] + tonumber(served), bill[2] + tonumber(owed)}
      if length == began_at and #entries > 0 and entries[1].ending == '' then
        local first = length == tonumber(call('HGET', P .. 'jobs:' .. uid, 'stage:' .. index) or 0)
        if first then note(uid, 'first_token', index, member) end
      end
    end
    readers = call('HGET', P .. 'request:' .. uid, 'reading') or nil
    for i = length - start + 1, #entries do
      if kind ~= 'result' then call('RPUSH', journal, entries[i].payload) end -- a result replaces the journal
      if entries[i].shown >= 0 then tell(readers, 'entry', uid, index, entries[i].payload) end
      local event, name, request = string.match(entries[i].ending, '^(%S+) (%S+) (%S+)$')
      if event then
        note(uid, event, index, member, name)
        drop_call(ref, request)
      end
    end
    local onward = string.match(kind, '^onward (.*)$')
    if onward then -- the job stays open, and keeps its journal
      call('HINCRBY', P .. 'request:' .. uid, 'open', 1)
      call('HSET', P .. 'jobs:' .. uid, 'stage:' .. index, whole(start + #entries))
      note(uid, 'stage', index, member)
      close(uid, index, 'onward')
      enqueue({{uid = uid, index = index, lane = onward, payload = ending}}, #ending)
    elseif ending ~= '' then
      call('HSET', P .. 'jobs:' .. uid, kind .. ':' .. index, ending)
      note(uid, 'finished', index, member)
      close(uid, index, kind == 'result' and 'completed' or 'failed')
      if kind == 'result' then
        call('DEL', journal)
        tell(readers, 'result', uid, index, ending)
      end
    end
  end
  table.insert(verdicts, readers and 2 or accepted and 1 or 0)
end

local busy = call('EXISTS', P .. 'load') == 1
for lane, bill in pairs(bills) do
  local account, _, tenant = account_of(lane)
  if busy and bill[1] > 0 then call('HINCRBYFLOAT', P .. 'served', account, string.format('%.6f', bill[1])) end
  if bill[2] > 0 then
    local from = math.max(now(), tonumber(call('HGET', P .. 'paid', tenant) or 0))
    call('HSET', P .. 'paid', tenant, string.format('%.3f', from + bill[2]))
  end
end
return reply(verdicts)
