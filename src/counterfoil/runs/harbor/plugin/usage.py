"""Measures the memory that a sandbox's processes use, from its own /proc."""

import contextlib
import os
import re
from pathlib import Path

_RESIDENT = re.compile(rb"^(?:RssAnon|RssShmem|VmSwap):\s+(\d+)", re.MULTILINE)
_PROPORTIONAL = re.compile(rb"^(?:Pss_Anon|Pss_Shmem|SwapPss):\s+(\d+)", re.MULTILINE)
_BYTES_PER_FILE = 1024  # kernel memory that even an empty file uses


def memory_exceeds(limit: int) -> bool:
    for mount in "/", "/dev/shm":
        disk = os.statvfs(mount)
        limit -= (disk.f_files - disk.f_ffree) * _BYTES_PER_FILE
    processes = [path for path in Path("/proc").iterdir() if path.name.isdigit() and path.name != "1"]
    resident = {process: _sum(process / "status", _RESIDENT) for process in processes}
    if sum(resident.values()) <= limit:
        return False
    # That counted a page once for each fork that shares it. The exact figure is slow, and a process can withhold it.
    return sum(_sum(p / "smaps_rollup", _PROPORTIONAL) or _sum(p / "status", _RESIDENT) for p in resident) > limit


def _sum(path: Path, fields: re.Pattern[bytes]) -> int:
    with contextlib.suppress(OSError):  # it has just ended
        return sum(map(int, fields.findall(path.read_bytes()))) << 10
    return 0
