"""Links the generated kernels when a wheel is built, and in place for an editable install.

EADNET_MACHINE=aarch64 cross-builds for that machine. EADNET_MACHINE=none links no kernels.
"""

import os
import sys
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelsHook(BuildHookInterface):
    def initialize(self, version, build_data):
        sys.path.insert(0, str(Path(self.root, "src")))
        from eadnet.native import build
        from eadnet.native.system import System

        host = System.host()
        system = System(host.os, os.environ.get("EADNET_MACHINE", host.machine))
        self._temporary_directory = tempfile.TemporaryDirectory()
        if not system.is_supported:
            self.app.display_warning(f"{system.name} has no kernels, so eadnet needs ONNX Runtime.")
            build_data["dependencies"] += self.metadata.core.optional_dependencies["onnx"]
        elif version == "editable":
            build.build_in_place()
        else:
            for library in build.LIBRARIES:
                name = system.get_library_name(library.name)
                path = Path(self._temporary_directory.name, name)
                build.build_library(library, system, path)
                build_data["force_include"][str(path)] = f"eadnet/{library.name}/{name}"
            build_data.update(pure_python=False, tag=system.wheel_tag)

    def finalize(self, version, build_data, artifact_path):
        self._temporary_directory.cleanup()
