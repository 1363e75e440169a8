-- Offers a fully written file to later requests with the same contents.
local contents, name = arg(), arg()
if call('EXISTS', P .. 'claimants:' .. name) == 1 then call('SET', P .. 'shared:' .. contents, name) end
return 1
