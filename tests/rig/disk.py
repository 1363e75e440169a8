"""A small disk for tests to fill: a tmpfs in a mount namespace of its own.

Where none can be mounted, or with PRETEND_DISK=1, it is a folder that Python's processes take for a small disk.
"""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from rig.stack import Stack, wait_for

MB = 1 << 20

_UNSHARE = ("unshare", "--map-root-user", "--mount", "sh", "-c")
_MOUNT = 'mount -t tmpfs -o size="$1" tmpfs "$0"'


class SmallDisk:
    """Put files under `path`, and start services with `env`. Only a `real` one makes a write fail."""

    def __init__(self, stack: Stack, size: int) -> None:
        (folder := stack.directory / "disk").mkdir()
        self.size, self.path, self.env = size, folder, {}
        self.real = not os.environ.get("PRETEND_DISK") and _can_mount(folder)
        if self.real:
            holder = stack.run("disk", [*_UNSHARE, f"{_MOUNT} && echo mounted && exec sleep 600", folder, str(size)])
            wait_for(lambda: "mounted" in holder.output, "the mount")
            self.path = Path(f"/proc/{holder.pid}/root{folder}")
        else:
            (site := stack.directory / "site").mkdir()
            (site / "sitecustomize.py").write_text(f"import rig.disk; rig.disk.pretend({str(folder)!r}, {size})")
            paths = [str(site), str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
            self.env = {"PYTHONPATH": os.pathsep.join(filter(None, paths))}

    @property
    def free(self) -> int:
        return shutil.disk_usage(self.path).free if self.real else _free(self.path, self.size)

    def leave(self, free: int) -> None:
        """Grow or shrink a file of somebody else's, so that about this much is free."""
        with suppress(OSError), (self.path / "ballast").open("ab", buffering=0) as ballast:
            if (surplus := self.free - free) < 0:
                ballast.truncate(max(ballast.tell() + surplus, 0))
            else:
                ballast.write(bytes(surplus))


def pretend(folder: str, size: int) -> None:
    """Make this process see every disk as one of `size` bytes that holds only `folder`."""

    def statvfs(_: object) -> os.statvfs_result:
        free = _free(Path(folder), size)
        return os.statvfs_result((1, 1, size, free, free, 0, 0, 0, 0, 255))

    os.statvfs = statvfs


def _free(folder: Path, size: int) -> int:
    """Count the folder's files, and those in it that this process has open but that have no name."""
    for path in [*folder.rglob("*"), *Path("/proc/self/fd").glob("*")]:
        with suppress(OSError):
            if not path.is_symlink() or (path.readlink().is_relative_to(folder) and not path.stat().st_nlink):
                size -= path.stat().st_size
    return max(size, 0)


def _can_mount(folder: Path) -> bool:
    with suppress(OSError):
        return subprocess.run([*_UNSHARE, _MOUNT, folder, str(MB)], capture_output=True).returncode == 0
    return False
