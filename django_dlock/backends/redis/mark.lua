-- The start of the script: the store's side of the grace period, which ../grace.py explains.
-- RUN, the run of this server, and GRACE are defined before it.
local key, op, name, token = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
local call, find, match, format, sub = redis.call, string.find, string.match, string.format, string.sub
local time = call('TIME')
local now = time[1] * 1000000 + time[2]
-- The named record, and what is left of the grace period.
local record, grace = nil, 0

if op == 'acquire' or op == 'reclaim' or op == 'look' then
  -- The mark is a field of the hash, so that it goes when the records go. No lock with the field's
  -- name belongs in this hash. To release 0.1 it looks like an empty record that is never swept.
  local field = 'mark.' .. sub(key, -1)
  local found = call('HMGET', key, name or field, field)
  local mark = found[2]
  local run, ends = match(mark or '', '^1 0 (%S+) (%d+)')
  record, grace = found[1], (ends or 0) - now
  -- A grace period that is too long was begun on a clock that has been set back since.
  local is_new = not run or (run ~= RUN and RUN ~= '-') or grace > GRACE
  if is_new then mark, grace = format('1 0 %s %d\n', RUN, now + GRACE), GRACE end
  if grace < 0 then grace = 0 end
  -- A look always writes, since only a write shows that this server is still the primary.
  if is_new or op == 'look' then
    call('HDEL', key, '')  -- See save().
    call('HSET', key, field, mark)
  end
  if op == 'look' then return mark .. format('%d', grace) end
elseif name then
  record = call('HGET', key, name)
end

