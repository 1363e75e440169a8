-- Any pack that has to be written again: {pack, settled, expires, {{uid, start, length}...}}, or {}.
local pack = call('SRANDMEMBER', P .. 'packs-to-rewrite')
if not pack then return {} end
local requests = {}
for i, request in ipairs(requests_in(pack)) do requests[i] = {request[1], request[2].start, request[2].length} end
return {pack, call('ZSCORE', P .. 'packs-by-age', pack), call('ZSCORE', P .. 'packs', pack), requests}
