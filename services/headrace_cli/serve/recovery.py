"""Gets the private Redis going again after a full disk or a power cut, and says what it found."""

import asyncio
import logging
import shlex
import signal
from dataclasses import dataclass
from pathlib import Path

from headrace.disk import DISK_FULL, Disk
from headrace.observability.diagnosis.findings import size
from headrace.observability.diagnosis.machine import check_disks
from headrace.service import CannotStart
from headrace_cli.serve import aof

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_LEAST_FREE = 1 << 20  # Redis exits on a write that fails, so with less it would only be started again and again


@dataclass(frozen=True)
class Recovery:
    data_dir: Path
    reserve_mb: int | None

    def disk(self) -> Disk:
        return Disk.of(self.data_dir, self.reserve_mb)

    async def watch_disk(self) -> None:
        """Log each time that the disk's free space falls below the reserve, and each time that it is back."""
        was_full = False
        while True:
            for finding in check_disks([self.data_dir], self.reserve_mb):  # none while the folder does not exist
                if (is_full := finding.level == "problem") and not was_full:
                    log.warning("%s; %s", finding.text, finding.remedy)
                elif was_full and not is_full:
                    log.info("there is room again: %s", finding.text)
                was_full = is_full
            await asyncio.sleep(_POLL_SECONDS)

    async def prepare(self, status: int | None) -> bool:
        """Wait for room and repair a torn tail. `status` is Redis's last exit status. True if the disk was to blame."""
        # A failed write may have been taken back, so a disk that stopped Redis need not be quite full now.
        disk, gave_up = self.disk(), status not in (None, 0, -signal.SIGKILL)
        if is_short := disk.free < _LEAST_FREE or (gave_up and disk.room < 0):
            log.error("the disk of %s is full (%s free); Redis starts when it has room", self.data_dir, size(disk.free))
        aof.remove_failed_rewrites(self.data_dir)
        waited = False
        while self.disk().free < _LEAST_FREE or not await asyncio.to_thread(self._repair, gave_up):
            if not (is_short or waited):
                log.error("the disk of %s is too full to repair Redis's append-only file; waiting", self.data_dir)
            waited = True
            await asyncio.sleep(_POLL_SECONDS)
        return is_short and waited

    def _repair(self, gave_up: bool) -> bool:
        """Cut off a torn tail, if there is one. False if there is no room for its copy."""
        try:
            # Reading the files through takes longer than Redis's own loading, so it waits for a sign of damage.
            suspect = gave_up or not aof.ends_cleanly(self.data_dir)
            if not (suspect and (damage := aof.find_damage(self.data_dir))):
                return True
            if not damage.is_tail:
                raise CannotStart(_refusal(damage))
            copy = aof.cut_tail(damage, self.data_dir / "damaged", whole=damage.size <= self.disk().room)
        except OSError as error:
            if error.errno in DISK_FULL:
                return False
            raise CannotStart(f"cannot check or repair Redis's append-only file: {error}") from error
        message = "repaired %s: cut off a torn tail of %d bytes, as a crash or a power cut leaves; kept a copy: %s"
        log.warning(message, damage.file, damage.size - damage.sound, copy)
        return True


def _refusal(damage: aof.Damage) -> str:
    cut = f"truncate -s {damage.sound} {shlex.quote(str(damage.file))}"
    return (
        f"{damage.file} is damaged after byte {damage.sound} of {damage.size}, and a repair would drop accepted work, "
        f"so nothing was changed; restore {aof.FOLDER} from a backup, or give another --data-dir"
        + f", or give up all that came after the damage: copy the file and run `{cut}`"
        * damage.is_last
    )
