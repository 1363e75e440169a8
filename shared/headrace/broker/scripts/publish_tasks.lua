while more() do call('HSET', P .. 'tasks', arg(), arg()) end
post('cards', 'card - 0 ')
return reply(1)
