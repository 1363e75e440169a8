-- Prefix affinity: a job prefers the worker whose cache has the start of its prompt. All of it is a hint, which a release
-- that does not know it can ignore. take.lua decides how long a job waits for that worker.

-- Notes that a worker has computed a job's prompt.
local function leave_prefix(uid, index, worker)
  local MOST, SECONDS = 65536, 3600
  local name, key = call('HGET', P .. 'jobs:' .. uid, 'prefix:' .. index), P .. 'prefixes'
  if not name then return end
  call('HDEL', P .. 'jobs:' .. uid, 'prefix:' .. index)
  if call('HLEN', key) >= MOST then call('HDEL', key, call('HRANDFIELD', key)) end
  call('HSET', key, name, worker)
  call('EXPIRE', key, SECONDS)
end

local function takes_lane(worker, lane)
  return string.find(call('HGET', P .. 'kinds', worker) or '', work_of(lane), 1, true)
end

-- Whether a worker holds many more jobs than another that takes the lane. A sample stands for a large fleet.
local function is_overloaded(worker, lane)
  local SLACK, SAMPLE = 8, 8
  local excess = call('HLEN', P .. 'held:' .. worker) - SLACK
  for _, other in ipairs(excess > 0 and call('HRANDFIELD', P .. 'kinds', SAMPLE) or {}) do
    if excess > 2 * call('HLEN', P .. 'held:' .. other) and takes_lane(other, lane) then return true end
  end
  return false
end

-- Gives a new job its preference, by the names of its prompt's prefixes, shortest first. It uses up the note that it
-- follows: each job draws one successor, so a system prompt that many share does not draw them all to one worker.
local function follow_prefix(job, prefixes)
  if prefixes == '' or call('HLEN', P .. 'kinds') < 2 then return end
  local names, jobs = {}, P .. 'jobs:' .. job.uid
  for name in string.gmatch(prefixes, '%S+') do table.insert(names, name) end
  call('HSET', jobs, 'prefix:' .. job.index, names[#names])
  local workers = call('HMGET', P .. 'prefixes', unpack(names))
  for i = #names, 1, -1 do
    if workers[i] then call('HDEL', P .. 'prefixes', names[i]) end
    if workers[i] and takes_lane(workers[i], job.lane) then
      if not is_overloaded(workers[i], job.lane) then call('HSET', jobs, 'prefers:' .. job.index, workers[i]) end
      return
    end
  end
end
