-- Runs commands, each preceded by its word count, and returns their replies. A full Redis refuses them in a MULTI.
local replies = {}
while more() do
  local words = {}
  for i = 1, tonumber(arg()) do words[i] = arg() end
  table.insert(replies, call(unpack(words)))
end
return replies
