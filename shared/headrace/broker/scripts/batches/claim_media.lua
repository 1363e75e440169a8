-- Claims a file for a request that is about to be submitted: the one named, whose bytes are yet to be written, or
-- else the one that has these contents. Returns its name, or '' if there is none.
local uid, contents, name, timeout = arg(), arg(), arg(), tonumber(arg())
if name == '' then name = call('GET', P .. 'shared:' .. contents) end
if not name then return '' end
local lapses = whole(now() + timeout)
if not call('ZSCORE', BACKGROUND, 'discard_media:' .. name) then queue_background('discard_media', name, lapses) end
call('ZADD', BACKGROUND, 'LT', lapses, 'discard_media:' .. name)
call('ZADD', P .. 'claimants:' .. name, lapses, uid)
call('SADD', P .. 'claims:' .. uid, name)
return name
