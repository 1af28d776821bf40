"""Describes this computer for a benchmark report, without its name or its user's."""

import platform
import re
from importlib.metadata import version
from pathlib import Path

import eadnet
from eadnet.native.threads import get_cpu_count, read_system_file

_ARM_VENDOR = "0x41"
_ARM_CORES = {
    "0xd03": "Cortex-A53",
    "0xd05": "Cortex-A55",
    "0xd07": "Cortex-A57",
    "0xd08": "Cortex-A72",
    "0xd09": "Cortex-A73",
    "0xd0b": "Cortex-A76",
    "0xd42": "Cortex-A78AE",
}
"""The names of the part numbers in /proc/cpuinfo, which has no model name on 64-bit Arm."""


def describe_machine(root: Path = Path("/")) -> dict[str, str]:
    """Return the report's rows by title. `root` is the parent of proc and sys."""
    rows = {
        "board": read_system_file(root / "proc/device-tree/model").strip("\0"),
        "CPU": _parse_cpu_name(read_system_file(root / "proc/cpuinfo")) or platform.processor(),
        "usable CPUs": str(get_cpu_count()),
        "governor": read_system_file(
            root / "sys/devices/system/cpu/cpu0/cpufreq/scaling_governor"
        ).strip(),
        "system": platform.platform(),
        "versions": f"eadnet {eadnet.__version__}, Python {platform.python_version()}, "
        f"NumPy {version('numpy')}",
    }
    return {title: value for title, value in rows.items() if value}


def _parse_cpu_name(cpuinfo: str) -> str:
    """Return the name of each kind of core in `cpuinfo`."""
    pattern = r"^CPU implementer\s*: (\S+)$.*?^CPU part\s*: (\S+)$"
    parts = re.findall(pattern, cpuinfo, re.MULTILINE | re.DOTALL)
    names = [
        (vendor == _ARM_VENDOR and _ARM_CORES.get(part)) or f"implementer {vendor} part {part}"
        for vendor, part in parts
    ]
    names = names or re.findall(r"^model name\s*: (.+)$", cpuinfo, re.MULTILINE)
    return ", ".join(dict.fromkeys(names))
