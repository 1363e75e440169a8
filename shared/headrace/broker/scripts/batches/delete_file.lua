local id = arg()
withdraw_file(id)
wake_background('discard_file:' .. id)
return reply(1)
