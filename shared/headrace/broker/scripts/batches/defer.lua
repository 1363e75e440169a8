local job, wait = arg(), tonumber(arg())
return call('ZADD', BACKGROUND, 'XX', whole(now() + wait), job)
