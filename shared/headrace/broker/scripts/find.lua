-- A request by its tenant and id: {uid, digest, state}. The last two are empty if it has been moved.
local uid = uid_named(arg(), arg())
if not uid then return {} end
return {uid, call('HGET', P .. 'request:' .. uid, 'digest') or '', describe(uid, false)}
