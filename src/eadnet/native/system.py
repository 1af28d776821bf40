"""The systems that a library can be linked for."""

from __future__ import annotations

import platform
import sys
from dataclasses import dataclass

# The Zig target and the wheel's platform tag of each supported (os, machine).
_TARGETS = {
    ("linux", "x86_64"): ("x86_64-linux-gnu.2.28", "manylinux_2_28_x86_64"),
    ("linux", "aarch64"): ("aarch64-linux-gnu.2.28", "manylinux_2_28_aarch64"),
    ("darwin", "x86_64"): ("x86_64-macos.11.0", "macosx_11_0_x86_64"),
    ("darwin", "aarch64"): ("aarch64-macos.11.0", "macosx_11_0_arm64"),
    ("win32", "x86_64"): ("x86_64-windows-gnu", "win_amd64"),
}


@dataclass(frozen=True)
class System:
    """An `os` as in `sys.platform`, and a `machine` such as "x86_64" or "aarch64"."""

    os: str
    machine: str

    @classmethod
    def host(cls) -> System:
        """Return the system of this process, which may differ from that of the CPU."""
        if sys.maxsize < 2**32:  # Such as a 32-bit Raspberry Pi OS, whose kernel is 64-bit.
            return cls(sys.platform, "32-bit")
        machine = platform.machine().lower()
        if sys.platform == "win32":  # There, platform.machine() sees through x64 emulation on Arm.
            machine = "amd64" if "(AMD64)" in sys.version else "arm64"
        return cls(sys.platform, {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine))

    @property
    def name(self) -> str:
        return f"{self.os}-{self.machine}"

    @property
    def is_supported(self) -> bool:
        return (self.os, self.machine) in _TARGETS

    @property
    def zig_target(self) -> str:
        return _TARGETS[self.os, self.machine][0]

    @property
    def wheel_tag(self) -> str:
        return "py3-none-" + _TARGETS[self.os, self.machine][1]

    def get_library_name(self, stem: str) -> str:
        return f"lib{stem}" + {"darwin": ".dylib", "win32": ".dll"}.get(self.os, ".so")


SYSTEMS = tuple(System(os, machine) for os, machine in _TARGETS)
