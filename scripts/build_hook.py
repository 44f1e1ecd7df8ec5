"""hatchling's hook that compiles the native engine. If that fails, the package is built without it."""

import runpy
import sysconfig
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = "graphsdk/runtime/engines/native"


class NativeCoreHook(BuildHookInterface):
    def initialize(self, version, build_data):
        builder = runpy.run_path(str(Path(self.root, PACKAGE, "build.py")))
        self.staging = tempfile.TemporaryDirectory()
        is_editable = version == "editable"
        result = builder["build"](Path(self.root, PACKAGE) if is_editable else Path(self.staging.name))
        is_built = result.name != builder["FAILURE_NOTE"]
        if not is_built:
            self.app.display_warning(f"graphsdk is built without its native engine: {result.read_text('utf-8')}")
        if is_editable:
            return
        build_data["force_include"][str(result)] = f"{PACKAGE}/{result.name}"
        if is_built:  # The core does not use Python's C API, so it suits every Python of this platform.
            build_data["pure_python"] = False
            build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")

    def finalize(self, version, build_data, artifact_path):
        self.staging.cleanup()
