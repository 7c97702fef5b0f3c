"""Runs tools/env/install and tools/env/compiler against a stand-in for the package manager."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from .commands import ROOT

CONDA = """import os, pathlib, signal, sys, time
with open(os.environ["CALLS"], "a") as calls:
    print(*sys.argv[1:], file=calls)
prefix = pathlib.Path(sys.argv[4])
prefix.mkdir()
if "INTERRUPT" in os.environ:
    (prefix / "half-written").touch()
    os.kill(os.getppid(), signal.SIGKILL)
else:
    time.sleep(0.5)
    (prefix / "program").touch()
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "bin").mkdir()
    for program in ("bash", "cat", "cut", "dirname", "flock", "grep", "mkdir", "rm", "sed", "sha256sum", "touch"):
        (tmp_path / "bin" / program).symlink_to(shutil.which(program))
    defaults = {"PATH": tmp_path / "bin", "AMPGUARD_CACHE": tmp_path / "cache", "CALLS": tmp_path / "calls"}

    def start(script, *arguments, **variables):
        command = [ROOT / "tools/env" / script, *arguments]
        return subprocess.Popen(command, env=defaults | variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    return start


@pytest.mark.parametrize(
    ("command", "variables", "message"),
    [
        (["install", "bazel"], {}, "install micromamba, mamba or conda"),
        (["compiler"], {}, "install a C++ compiler"),
        (["install", "nonesuch"], {}, "no environment named 'nonesuch'"),
        (["install", "bazel"], {"AMPGUARD_CACHE": "/with space"}, "holds a space"),
    ],
)
def test_says_what_is_missing(start, command, variables, message):
    process = start(*command, **variables)
    assert message in process.communicate()[1]
    assert process.returncode == 2


def test_a_killed_install_counts_for_nothing_and_two_at_once_make_one(start, tmp_path):
    (tmp_path / "bin/conda").write_text(f"#!{sys.executable}\n{CONDA}")
    (tmp_path / "bin/conda").chmod(0o755)
    assert start("install", "bazel", INTERRUPT="1").communicate()[0] == ""
    first, second = start("install", "bazel"), start("install", "bazel")
    prefix = first.communicate()[0]
    assert second.communicate()[0] == start("install", "bazel").communicate()[0] == prefix
    assert sorted(file.name for file in Path(prefix.strip()).iterdir()) == [".ampguard-installed", "program"]
    calls = (tmp_path / "calls").read_text().splitlines()
    assert len(calls) == 2 and "--override-channels --channel conda-forge bazel=" in calls[0]
