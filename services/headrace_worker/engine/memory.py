"""How much of the host's memory this process can take."""

from pathlib import Path

import psutil

from headrace_worker.engine.cgroups import groups, read

# The limit, the usage, and the line of memory.stat for the part of the usage that the kernel would drop first.
_NAMES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def total_memory(root: Path = Path("/")) -> int:
    limits = (read(group / limit_file) for group in groups("memory", root) for limit_file, _, _ in _NAMES)
    return min([int(psutil.virtual_memory().total), *(int(limit) for limit in limits if limit.isdigit())])


def free_memory(root: Path = Path("/")) -> int:
    free = int(psutil.virtual_memory().available)
    for group in groups("memory", root):
        stat = dict(line.split() for line in read(group / "memory.stat").splitlines())
        for limit_file, usage_file, droppable in _NAMES:
            limit, usage = read(group / limit_file), read(group / usage_file)
            if limit.isdigit() and usage.isdigit():
                free = min(free, int(limit) - int(usage) + int(stat.get(droppable, 0)))
    return max(free, 0)
