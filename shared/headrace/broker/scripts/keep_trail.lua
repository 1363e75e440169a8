-- Stores what a stream's short event ids stand for. Returns 0 if the request is gone, or has too many trails.
local request, name, trail = P .. 'request:' .. arg(), arg(), arg()
local MOST_TRAILS = 1024
local fields = call('HLEN', request)
if fields == 0 or fields >= MOST_TRAILS then return 0 end
call('HSET', request, 'trail:' .. name, trail)
return 1
