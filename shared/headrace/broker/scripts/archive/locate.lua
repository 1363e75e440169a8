-- Where a moved request lies: {pack, start, length}, or {}.
local it = moved(arg())
return it and {it.pack, it.start, it.length} or {}
