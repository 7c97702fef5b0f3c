"""Makes the environment of an upstream release in the user's cache, and runs a witness script in it."""

import fcntl
import hashlib
import json
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..commands import ROOT, cache, installed

# The worker's folder holds nothing but what a script may import, because that folder comes first on its path.
WORKER = Path(__file__).parent / "upstream_side/witness_worker.py"


class WitnessError(Exception):
    """One witness has failed, and the command goes on with the next."""


def output_of(*command: str | Path, given: str = "", environment: dict[str, str] | None = None) -> str:
    done = subprocess.run(command, input=given, capture_output=True, text=True, env=environment, check=False)
    if done.returncode != 0:
        raise WitnessError((done.stdout + done.stderr).strip()[-4000:])
    return done.stdout.strip()


def environments() -> Path:
    return cache() / "witness"


def uv(*arguments: str | Path, given: str = "") -> str:
    # The packages lie beside the environments, so that each package is stored once and linked into them.
    settings = {"UV_CACHE_DIR": str(environments() / "packages"), "UV_HTTP_TIMEOUT": "600"}
    return output_of(installed("uv") / "bin/uv", "--no-config", *arguments, given=given, environment=os.environ | settings)


def interpreter(python: str) -> Path:
    return installed(f"python-{python}") / "bin/python"


@dataclass(frozen=True)
class Environment:
    python: str
    packages: tuple[str, ...]  # This names every package, as name==version.

    @staticmethod
    def resolved(python: str, requirements: list[str]) -> "Environment":
        options = ["--python", str(interpreter(python)), "--no-header", "--no-annotate"]
        return Environment(python, tuple(uv("pip", "compile", *options, "-", given="\n".join(requirements)).splitlines()))

    def prefix(self) -> Path:
        prefix = environments() / hashlib.sha256(repr(self).encode()).hexdigest()[:12]
        environments().mkdir(parents=True, exist_ok=True)
        with prefix.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            finished = prefix / ".ampguard-installed"
            if not finished.exists():
                shutil.rmtree(prefix, ignore_errors=True)
                uv("venv", "--python", interpreter(self.python), prefix)
                if self.packages:
                    uv("pip", "install", "--python", prefix / "bin/python", "--no-deps", *self.packages)
                finished.touch()
        return prefix

    def run(self, script: Path) -> dict[str, list[dict[str, Any]]]:
        """Returns what each rank saw in each check."""
        prefix = self.prefix()
        # There is one thread, because the worker forks, and so that sums come out the same on every machine.
        settings = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
        settings |= {"PATH": f"{prefix / 'bin'}:{os.environ['PATH']}", "PYTHONHASHSEED": "0"}
        settings["PYTHONPATH"] = str(ROOT / "harness/upstream")
        with tempfile.NamedTemporaryFile() as output:
            command = [prefix / "bin/python", WORKER, script, Path(output.name)]
            output_of(*command, environment=os.environ | settings)
            seen: dict[str, list[dict[str, Any]]] = json.load(output)
        return seen
