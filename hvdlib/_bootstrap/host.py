"""Facts about this host that choose the data path."""

from __future__ import annotations

import math
import os
import socket
from pathlib import Path


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def host_id() -> str:
    """Equal for processes that can reach each other's Unix sockets, and so can share memory."""
    kernel = _read("/proc/sys/kernel/random/boot_id") or socket.gethostname()
    try:
        return f"{kernel}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return kernel


def cpu_quota() -> float:
    """How many cores' worth of time the control groups allow."""
    root = Path("/sys/fs/cgroup")
    limits = []
    for line in _read("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for part in (group, *group.parents):
            if not controllers:
                limits.append(_read(root / part / "cpu.max").split())
            elif "cpu" in controllers.split(","):  # version 1
                files = ("cpu.cfs_quota_us", "cpu.cfs_period_us")
                limits.append([_read(root / "cpu" / part / name) for name in files])
    return min(
        (int(limit[0]) / int(limit[1]) for limit in limits if limit and limit[0].isdecimal()),
        default=math.inf,
    )


def _cache_bytes(level: int, default: int) -> int:
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        size = _read(cache / "size").removesuffix("K")
        if _read(cache / "level") == str(level) and size.isdecimal():
            return int(size) << 10
    return default


def chunk_bytes(oversubscribed: bool) -> int:
    """What a rank stages in one step. It should stay in the core's own cache until it is read,
    unless ranks share cores: every step then costs a context switch, and fewer are better."""
    largest = 1 << 20
    return largest if oversubscribed else max(64 << 10, min(_cache_bytes(2, largest) // 2, largest))


def last_cache_bytes() -> int:
    """Results beyond this are written past the caches. Large figures span many cores' slices."""
    return min(_cache_bytes(3, 32 << 20), 64 << 20)
