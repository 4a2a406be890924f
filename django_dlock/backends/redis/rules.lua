-- The grant rules of ../rules.py, for the records in one hash (field: name, value: record).
-- A record is a line "<format> <highest fence>", then a line for each entry:
--   <token> <state> <expires> <since> <fence> <shared> <limit> <ttl> <inbox> <holder>
-- Only the front of a queue is parsed, so a long queue costs little more than a short one.
local key, op, name, token = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
local call, find, match, format, sub = redis.call, string.find, string.match, string.format, string.sub
local time = call('TIME')
local now = time[1] * 1000000 + time[2]
local record = name and call('HGET', key, name)

-- The short path: taking a free name, and leaving it free. `terms` is an entry's last five fields.

if op == 'acquire' and not record then
  local stamp, terms = format('%d', now), ARGV[4]
  call('HSET', key, name, '1 ' .. stamp .. '\n' .. token
    .. format(' H %d ', now + match(terms, '^%d %d+ (%d+)')) .. stamp .. ' ' .. stamp .. ' ' .. terms .. '\n')
  return now
elseif op == 'release' and record then
  local _, at, highest, first, expires = find(record, '^1 (%d+)\n(%x+) H (%d+)')
  if first == token and find(record, '\n', at, true) == #record
      and highest + 0 <= now and ARGV[4] + 0 <= now and expires + 0 > now then
    return call('HDEL', key, name)
  end
end

-- The rules.

local MOST_AHEAD = 50

-- The record's parts. `front` is the entries that have been parsed; the others start at `rest`.
local fence, front, rest

local function open()
  fence, front, rest = 0, {}, 1
  if record then
    local _, stop, highest = find(record, '^1 (%d+)\n')
    assert(stop, 'A lock is stored in a format that needs a newer django_dlock.')
    fence, rest = highest + 0, stop + 1
  else
    record = ''
  end
end

-- The entry at a position of the record, and where the next one starts.
local function parse(at)
  local _, stop, who, state, expires, since, its_fence, terms, shared, limit, inbox =
    find(record, '^(%x+) (%a) (%d+) (%d+) (%d+) ()(%d) (%d+) %d+ (%S+) ', at)
  stop = find(record, '\n', stop, true)
  return {token = who, state = state, expires = expires, since = since, fence = its_fence,
          terms = sub(record, terms, stop - 1), shared = shared, limit = limit, inbox = inbox}, stop + 1
end

local function line(e)
  return e.token .. ' ' .. e.state .. ' ' .. e.expires .. ' ' .. e.since .. ' ' .. e.fence .. ' ' .. e.terms .. '\n'
end

-- Takes a token's entry out of the record. Returns it if it is alive, and where it stood.
local function cut(wanted)
  local at = find(record, '\n' .. wanted, 1, true)
  if not at then return end
  local e, after = parse(at + 1)
  record = sub(record, 1, at) .. sub(record, after)
  if e.expires + 0 > now then return e, at + 1 end
end

local function put(e, at)
  record = sub(record, 1, at - 1) .. line(e) .. sub(record, at)
end

-- Moves the admitted entries to `front`, dropping the dead among them.
local function admit()
  local room = math.huge
  while rest <= #record and #front < room do
    local e, after = parse(rest)
    if e.expires + 0 > now then
      if e.limit ~= '0' then room = math.min(room, e.limit + 0) end
      if #front >= room or e.shared ~= (front[1] or e).shared then break end
      front[#front + 1] = e
    end
    rest = after
  end
end

-- Writes the record, and tells the waiters in `front` that have not been told.
local function save()
  local lines, offers = {format('1 %d\n', fence)}, {}
  for i, e in ipairs(front) do
    if e.state == 'W' then e.state, offers[#offers + 1] = 'O', e end
    lines[i + 1] = line(e)
  end
  if #front == 0 and rest > #record and fence <= now then
    call('HDEL', key, name)
  else
    -- A full Redis refuses a script whose first write may grow, but a lock has to be able to go.
    -- So delete a field that never exists. Deleting the real one would fail a migrating slot.
    if op ~= 'acquire' then call('HDEL', key, '') end
    call('HSET', key, name, table.concat(lines) .. sub(record, rest))
  end
  for _, e in ipairs(offers) do
    redis.pcall('PUBLISH', match(key, '^(.*:)') .. e.inbox, e.token)  -- A waiter also polls.
  end
end

local function holds(e)
  return e and (e.state == 'H' or e.state == 'R')
end

-- How many live entries stand between the admitted ones and a position.
local function count_ahead(position)
  local count, at = 0, rest
  while at < position and count < MOST_AHEAD do
    if match(record, '^%x+ %a (%d+)', at) + 0 > now then count = count + 1 end
    at = find(record, '\n', at, true) + 1
  end
  return count
end

open()
if op == 'acquire' then
  local terms, since, queue_for = ARGV[4], match(ARGV[5], '(%d+) (%d+)')
  local mine, at = cut(token)
  if not holds(mine) then
    if not mine or (since ~= '0' and since ~= mine.since) then
      at = #record + 1
      if since ~= '0' then  -- It goes behind the holders, and behind all who came before it.
        at = rest
        for state, expires, arrived, after in string.gmatch(record, '\n%x+ (%a) (%d+) (%d+) ()') do
          if expires + 0 > now and (state == 'H' or state == 'R' or arrived + 0 <= since + 0) then
            at = find(record, '\n', after, true) + 1
          end
        end
      end
    end
    since = since ~= '0' and since or mine and mine.since or format('%d', now)
    mine = {token = token, state = 'W', expires = format('%d', now + math.max(queue_for + 0, 1)),
            since = since, fence = '0', terms = terms}
  end
  local without, start = record, rest
  put(mine, at)
  admit()
  local first_expiry = math.huge
  for _, e in ipairs(front) do
    if e.token == token and e.state ~= 'R' then
      if e.state == 'W' then
        fence = math.max(now, fence + 1)
        e.state, e.since, e.fence = 'H', format('%d', now), format('%d', fence)
      end
      e.expires = format('%d', now + match(terms, '^%d %d+ (%d+)'))
      save()
      return e.fence + 0
    end
    first_expiry = math.min(first_expiry, e.expires + 0)
  end
  local holder = match(front[1].terms, '^%d %d+ %d+ %S+ (.*)')
  local refusal = {mine.since + 0, first_expiry - now, count_ahead(at), holder}
  if queue_for == '0' and not holds(mine) then
    record, front, rest = without, {}, start
    admit()
  end
  save()
  return refusal

elseif op == 'release' then
  local mine = cut(token)
  if mine then fence = math.max(fence, ARGV[4] + 0) end
  if find(record, ' W ', 1, true) then admit() end  -- A crowd of readers need not be parsed.
  save()
  return holds(mine) and 1 or 0

elseif op == 'renew' then  -- name, token, ttl; name, token, ttl; ...
  local wanted, held, renewed = {}, {}, {}
  for i = 2, #ARGV, 3 do
    wanted[ARGV[i]] = wanted[ARGV[i]] or {}
    wanted[ARGV[i]][ARGV[i + 1]] = ARGV[i + 2]
  end
  for each, ttls in pairs(wanted) do
    name, record = each, call('HGET', key, each)
    open()
    record = string.gsub(record, '\n(%x+) H (%d+)', function(who, expires)
      held[who] = ttls[who] and expires + 0 > now or held[who]
      return ttls[who] and held[who] and format('\n%s H %d', who, now + ttls[who])
    end)
    save()
  end
  for i = 3, #ARGV, 3 do renewed[i / 3] = held[ARGV[i]] and '1' or '0' end
  return table.concat(renewed)

elseif op == 'transfer' then
  local floor, successor, ttl, holder = ARGV[4], ARGV[5], ARGV[6], ARGV[7]
  local mine, at = cut(token)
  if not mine then mine, at = cut(successor) end
  if not (mine and mine.state == 'H') then return 0 end
  mine.token, mine.expires, fence = successor, format('%d', now + ttl), math.max(fence, floor + 0)
  mine.terms = mine.shared .. ' ' .. mine.limit .. ' ' .. ttl .. ' - ' .. holder
  put(mine, at)
  save()
  return 1

elseif op == 'revoke' then
  local mine, at = cut(token)
  if not holds(mine) then return 0 end
  mine.state = 'R'
  put(mine, at)
  save()
  return 1

elseif op == 'read' then
  return {now, name and (record ~= '' and {name, record} or {}) or call('HGETALL', key)}

elseif op == 'sweep' then  -- Samples, so its cost does not grow with the number of live locks.
  local sample, swept = call('HRANDFIELD', key, 32, 'WITHVALUES'), 0
  for i = 1, #sample, 2 do
    local last = tonumber(match(sample[i + 1], '^1 (%d+)\n')) or math.huge
    for expires in string.gmatch(sample[i + 1], '\n%x+ %a (%d+)') do
      last = math.max(last, expires + 0)
    end
    if last <= now then swept = swept + call('HDEL', key, sample[i]) end
  end
  return swept
end
