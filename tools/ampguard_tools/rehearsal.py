"""Does in FOLDER what docs/suite/releasing.md has a runner with no network do.

It uses CMake, nvcc and PyPI's CUDA wheel of torch, or the wheel of the Python that PYTHON names. It needs no GPU and is not
a GPU run: the cuda tests start and are skipped.
"""

import argparse
import os
import subprocess
from pathlib import Path

from . import bundle
from .commands import cache, exit_with, installed, parser_for, path_with, run


def python_with_torch() -> Path:
    uv, prefix = installed("uv") / "bin/uv", cache() / "offline-runner"
    run(uv, "--no-config", "venv", "--allow-existing", "--python", installed("python-3.10") / "bin/python", prefix)
    run(uv, "--no-config", "pip", "install", "--python", prefix / "bin/python", "torch==2.11.0")
    return prefix / "bin/python"


def main(arguments: list[str]) -> int:
    parser = parser_for("tools/offline/rehearse", __doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("steps", metavar="STEP", nargs=argparse.REMAINDER, help="passed on to the bundle's run")
    options = parser.parse_args(arguments)
    python = os.environ.get("PYTHON") or str(python_with_torch())
    path = path_with(Path(python).parent, installed("cmake") / "bin", installed("cuda-toolkit") / "bin")
    variables = os.environ | {"PATH": path, "PYTHON": python, "AMPGUARD_REQUIRE_CUDA": "0"}
    # The runner has to make do with the modules that the bundle carries.
    variables.pop("PYTHONPATH", None)

    options.folder.mkdir(parents=True, exist_ok=True)
    bundle.main([str(options.folder / "ampguard.tar.gz")])
    run("tar", "-xzf", "ampguard.tar.gz", folder=options.folder)
    command = ["ampguard-bundle/run", "--minutes", "9.5", *options.steps]
    while (status := subprocess.call(command, cwd=options.folder, env=variables)) == os.EX_TEMPFAIL:
        pass
    return status


if __name__ == "__main__":
    exit_with(main)
