"""Puts the library and the command into the wheel: those in PULSATRIX_PREBUILT, or else cargo's."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARY, COMMAND = {
    "win32": ("pulsatrix.dll", "pulsatrix.exe"),
    "darwin": ("libpulsatrix.dylib", "pulsatrix"),
}.get(sys.platform, ("libpulsatrix.so", "pulsatrix"))
NOTICES = "NOTICES.txt"


def built_folder(crate: Path) -> Path:
    if folder := os.environ.get("PULSATRIX_PREBUILT"):
        return crate / folder
    if not shutil.which("cargo"):
        raise RuntimeError("building needs Rust's cargo, or PULSATRIX_PREBUILT to name a folder")
    subprocess.run(["cargo", "build", "--release", "--locked"], cwd=crate, check=True)
    query = ["cargo", "metadata", "--no-deps", "--format-version=1"]
    target = json.loads(subprocess.check_output(query, cwd=crate))["target_directory"]
    built = Path(target) / "release"
    subprocess.run(
        [sys.executable, crate / "tools" / "packaging" / "notices.py", built], check=True
    )
    return built


def stripped(source: Path, folder: Path) -> str:
    copy = str(shutil.copy(source, folder))
    if sys.platform == "linux":
        subprocess.run([os.environ.get("STRIP", "strip"), copy], check=True)
    return copy


class BundleLibrary(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if self.target_name != "wheel":
            raise RuntimeError("a source archive would lack the crate: build a wheel instead")
        self.scratch = tempfile.TemporaryDirectory()
        project, scratch = Path(self.root), Path(self.scratch.name)
        built = built_folder(project.parent.parent)
        if version == "editable":
            stripped(built / LIBRARY, project / "pulsatrix")
        else:
            build_data["force_include"][stripped(built / LIBRARY, scratch)] = f"pulsatrix/{LIBRARY}"
        build_data["shared_scripts"][stripped(built / COMMAND, scratch)] = COMMAND
        if (built / NOTICES).exists():
            build_data["extra_metadata"][str(built / NOTICES)] = NOTICES
        # It links no Python, so one wheel serves every version.
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        platform = os.environ.get("PULSATRIX_PLATFORM", platform)
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, *_: object) -> None:
        self.scratch.cleanup()
