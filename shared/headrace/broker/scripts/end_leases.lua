-- Ends the leases of members that are known to be dead. The next heartbeat rescues their work.
while more() do call('ZADD', P .. 'members', 'XX', 0, arg()) end
return 1
