-- Returns {the time, the totals}. The counts of moves are kept in "control", where every release adds to them.
local totals = call('HGETALL', P .. 'totals')
for _, kind in ipairs({'handover', 'migration'}) do
  table.insert(totals, 'moves kind=' .. kind)
  table.insert(totals, call('HGET', P .. 'control', kind) or '0')
end
return {whole(now()), totals}
