-- After mark.lua: the rules of ../rules.py, for the records in one hash (field: name, value: record).
-- A record is a line "<format> <highest fence>", then a line for each entry:
--   <token> <state> <expires> <since> <fence> <shared> <limit> <ttl> <inbox> <holder>
-- Only the front of a queue is parsed, so a long queue costs little more than a short one.

-- The short path: taking a free name, and leaving it free. `terms` is an entry's last five fields.

if op == 'acquire' and not record and grace == 0 then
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

-- `front` is the admitted entries, as far as they have been parsed, and `room` is the most that they
-- allow. The others start at the position `rest`.
local fence, front, room, rest
-- The caller's entry, or nil for none. It takes the place of the text between `from` and `to` only
-- when the record is saved, because each copy of a long record is slow.
local mine, from, to
-- The lines of the holders that were dropped because their time had run out.
local dead = ''

local function reply(answer)
  return dead == '' and answer or {answer, dead}
end

local function open()
  fence, front, room, rest = 0, {}, math.huge, 1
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

local function alive(e)
  return e and e.expires + 0 > now
end

local function holds(e)
  return e and (e.state == 'H' or e.state == 'R')
end

local function find_mine(wanted)
  local at = find(record, '\n' .. wanted, 1, true)
  if not at then return end
  from, mine, to = at + 1, parse(at + 1)
  if not alive(mine) then mine = nil end
end

-- Moves the admitted entries to `front`, dropping the dead among them.
local function admit()
  while #front < room and (from or rest <= #record) do
    local e, after = mine, to
    if rest ~= from then e, after = parse(rest) end
    if alive(e) then
      local limit = e.limit == '0' and room or math.min(room, e.limit + 0)
      if #front >= limit or e.shared ~= (front[1] or e).shared then break end
      front[#front + 1], room = e, limit
    elseif holds(e) then
      dead = dead .. line(e)
    end
    if rest == from then from = nil end
    rest = after
  end
end

-- Writes the record, and tells the waiters in `front` that have not been told.
local function save()
  local lines, offers = {format('1 %d\n', fence)}, {}
  for i, e in ipairs(front) do
    if e.state == 'W' and grace == 0 then e.state, offers[#offers + 1] = 'O', e end
    lines[i + 1] = line(e)
  end
  if from then lines[#lines + 1] = sub(record, rest, from - 1) .. (mine and line(mine) or '') end
  local head, tail = table.concat(lines), sub(record, from and to or rest)
  if #head + #tail == #lines[1] and fence <= now then
    call('HDEL', key, name)
  else
    -- A full Redis refuses a script whose first write may grow, but a lock has to be able to go.
    -- So delete a field that never exists. Deleting the real one would fail a migrating slot.
    if op ~= 'acquire' then call('HDEL', key, '') end
    call('HSET', key, name, head .. tail)
  end
  for _, e in ipairs(offers) do
    redis.pcall('PUBLISH', match(key, '^(.*:)') .. e.inbox, e.token)  -- A waiter also polls.
  end
end

-- How many live entries stand between the admitted ones and the caller's.
local function count_ahead()
  local count, at = 0, rest
  while from and at < from and count < MOST_AHEAD do
    if match(record, '^%x+ %a (%d+)', at) + 0 > now then count = count + 1 end
    at = find(record, '\n', at, true) + 1
  end
  return count
end

-- Where a waiter goes that first asked at `since`: behind the holders, and all who came before it.
local function place_for(since)
  local at = rest
  for state, expires, arrived, after in string.gmatch(record, '\n%x+ (%a) (%d+) (%d+) ()') do
    if expires + 0 > now and (state == 'H' or state == 'R' or arrived + 0 <= since + 0) then
      at = find(record, '\n', after, true) + 1
    end
  end
  return at
end

local function enqueue(terms, since, queue_for)
  if not mine or (since ~= '0' and since ~= mine.since) then
    if from then record = sub(record, 1, from - 1) .. sub(record, to) end
    from = since == '0' and #record + 1 or place_for(since)
    to = from
  end
  since = since ~= '0' and since or mine and mine.since or format('%d', now)
  mine = {token = token, state = 'W', expires = format('%d', now + math.max(queue_for + 0, 1)),
          since = since, fence = '0', terms = terms}
  mine.shared, mine.limit, mine.inbox = match(terms, '^(%d) (%d+) %d+ (%S+)')
end

local function reclaim(who, its_fence, terms)
  local shared, limit, ttl = match(terms, '^(%d) (%d+) (%d+)')
  local expires, lines = format('%d', now + ttl), {}
  mine, from = nil, nil
  find_mine(who)
  if holds(mine) then
    if mine.state == 'R' then return false end
    mine.expires = expires
    return true
  elseif grace == 0 then
    return false
  end
  for text, other, state, its_end, granted, its_shared, its_limit in
      string.gmatch(sub(record, rest), '((%x+) (%a) (%d+) %d+ (%d+) (%d) (%d+) [^\n]*\n)') do
    local is_rival = (state == 'H' or state == 'R') and its_end + 0 > now
      and (its_shared ~= shared or its_limit == '1' or limit == '1')
    if is_rival and granted + 0 > its_fence + 0 then return false end
    if not is_rival and other ~= who then lines[#lines + 1] = text end
  end
  front = {{token = who, state = 'H', expires = expires, since = its_fence, fence = its_fence, terms = terms}}
  record, rest, from, fence = table.concat(lines), 1, nil, math.max(fence, its_fence + 0)
  return true
end

open()
if op == 'acquire' then
  local terms, since, queue_for = ARGV[4], match(ARGV[5], '(%d+) (%d+)')
  find_mine(token)
  if not holds(mine) then enqueue(terms, since, queue_for) end
  admit()
  local is_admitted = not from
  if is_admitted and mine.state ~= 'R' and grace == 0 then
    if mine.state == 'W' then
      fence = math.max(now, fence + 1)
      mine.state, mine.since, mine.fence = 'H', format('%d', now), format('%d', fence)
    end
    mine.expires = format('%d', now + match(terms, '^%d %d+ (%d+)'))
    save()
    return reply(mine.fence + 0)
  end
  local first_expiry = math.huge
  for _, e in ipairs(front) do first_expiry = math.min(first_expiry, e.expires + 0) end
  local holder = match(front[1].terms, '^%d %d+ %d+ %S+ (.*)')
  local refusal = {mine.since + 0, first_expiry - now, count_ahead(), holder, grace}
  if queue_for == '0' and not holds(mine) then
    if is_admitted then  -- Only the grace period has kept it out.
      for i = #front, 1, -1 do if front[i] == mine then table.remove(front, i) end end
    end
    mine = nil
    admit()
  end
  save()
  return reply(refusal)

elseif op == 'release' then
  find_mine(token)
  local held = holds(mine)
  if mine then mine, fence = nil, math.max(fence, ARGV[4] + 0) end
  if find(record, ' W ', 1, true) then admit() end  -- A crowd of readers need not be parsed.
  save()
  return reply(held and 1 or 0)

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

elseif op == 'reclaim' then  -- name, token, fence, terms; name, token, fence, terms; ...
  local reclaimed = {}
  for i = 2, #ARGV, 4 do
    name, record = ARGV[i], call('HGET', key, ARGV[i])
    open()
    local is_back = reclaim(ARGV[i + 1], ARGV[i + 2], ARGV[i + 3])
    if is_back then save() end
    reclaimed[#reclaimed + 1] = is_back and '1' or '0'
  end
  return table.concat(reclaimed)

elseif op == 'transfer' then
  local floor, successor, ttl, holder = ARGV[4], ARGV[5], ARGV[6], ARGV[7]
  find_mine(token)
  if not mine then find_mine(successor) end
  if not (mine and mine.state == 'H') then return 0 end
  mine.token, mine.expires, fence = successor, format('%d', now + ttl), math.max(fence, floor + 0)
  mine.terms = mine.shared .. ' ' .. mine.limit .. ' ' .. ttl .. ' - ' .. holder
  save()
  return 1

elseif op == 'revoke' then
  find_mine(token)
  if not holds(mine) then return 0 end
  mine.state = 'R'
  save()
  return 1

elseif op == 'read' then
  return {now, name and (record ~= '' and {name, record} or {}) or call('HGETALL', key)}

elseif op == 'sweep' then  -- Samples, so its cost does not grow with the number of live locks.
  local sample, swept = call('HRANDFIELD', key, 32, 'WITHVALUES'), {}
  for i = 1, #sample, 2 do
    local last = tonumber(match(sample[i + 1], '^1 (%d+)\n')) or math.huge
    for expires in string.gmatch(sample[i + 1], '\n%x+ %a (%d+)') do
      last = math.max(last, expires + 0)
    end
    if last <= now then
      call('HDEL', key, sample[i])
      swept[#swept + 1] = {sample[i], match(sample[i + 1], '\n(.*)')}
    end
  end
  return swept
end
