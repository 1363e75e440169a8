-- Returns the models that a worker has run or loaded within so many milliseconds of the leases' clock.
local since, models = clock() - tonumber(arg()), {}
for _, model in ipairs(call('HKEYS', P .. 'cards')) do
  call('HSETNX', P .. 'seen', model, whole(clock())) -- an earlier release published it, so its time begins now
  if tonumber(call('HGET', P .. 'seen', model)) >= since then table.insert(models, model) end
end
return models
