"""The package's build compiles the CPU kernels. Where it cannot, it makes a wheel without them."""

import runpy
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileKernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        building = runpy.run_path(str(Path(self.root, "pallas_kernels/native/building.py")))
        try:
            libraries = building["build"]()
        except building["BuildError"] as error:
            self.app.display_warning(f"The CPU kernels are left out, and XLA will take their place: {error}")
            return
        build_data["artifacts"] += [f"/{path.relative_to(self.root)}" for path in libraries]
        # They are loaded with ctypes, so any Python will do.
        build_data |= {"pure_python": False, "tag": f"py3-none-{sysconfig.get_platform().replace('-', '_')}"}
