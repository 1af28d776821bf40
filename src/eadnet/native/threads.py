"""Counts the CPUs that this process can use."""

import math
import os
from pathlib import Path


def get_cpu_count() -> int:
    """Return the number of CPUs in the affinity mask, limited by a container's CPU quota."""
    # os.process_cpu_count() would do, but the training modules must also run on Python 3.12.
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([count or 1, *read_cgroup_quotas(Path("/"))])


def read_cgroup_quotas(root: Path) -> list[int]:
    """Return the CPU quotas, rounded up, of this process's cgroup and its ancestors."""
    mount = root / "sys/fs/cgroup"
    group = Path(read_system_file(root / "proc/self/cgroup").partition("0::/")[2].strip())
    limits = [
        read_system_file(mount / directory / "cpu.max") for directory in (group, *group.parents)
    ]
    version_1_names = "cpu.cfs_quota_us", "cpu.cfs_period_us"
    limits.append("".join(read_system_file(mount / "cpu" / name) for name in version_1_names))
    pairs = [limit.split() for limit in limits if limit[:1].isdigit()]  # Not "max" or "-1".
    return [math.ceil(int(quota) / int(period)) for quota, period in pairs]


def read_system_file(path: Path) -> str:
    """Return the text of `path`, or "" if it cannot be read."""
    try:
        return path.read_text()
    except OSError:
        return ""
