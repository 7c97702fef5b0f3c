"""Finds the releases of LibTorch that PyPI has, and installs their wheels in the cache that the witnesses use."""

import re
from pathlib import Path
from typing import NamedTuple

from ..commands import ROOT, CannotRun
from ..witnessing.environment import Environment, WitnessError, interpreter, uv

# The witnesses of current releases run on this Python, so the same wheels serve both.
PYTHON = "3.13"
# PyPI's libtorch_cpu.so links to the CUDA runtime and to CUPTI. Only a GPU needs the wheel's other gigabytes.
NEEDED_ON_A_CPU = re.compile(r"(torch|nvidia-cuda-(runtime|cupti)(-cu\d+)?)==")


class Release(NamedTuple):
    major: int
    minor: int
    patch: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}.{self.patch}"


def _release_in(text: str, pattern: str) -> Release:
    if not (found := re.search(pattern, text)):
        raise CannotRun(f"found no release of LibTorch in {text[:200]!r}")
    return Release(*map(int, found.groups("0")))


def oldest_supported() -> Release:
    return _release_in((ROOT / "tools/build/libtorch.bzl").read_text("utf-8"), r"_OLDEST = \((\d+), (\d+)(?:, (\d+))?\)")


def pinned() -> Release:
    return _release_in((ROOT / "tools/env/libtorch-cpu.yml").read_text("utf-8"), r"libtorch=(\d+)\.(\d+)\.(\d+)")


def newest(condition: str) -> Release:
    """Returns PyPI's newest release that meets a condition such as <2.12. uv has no command that lists them all."""
    options = ["--python", str(interpreter(PYTHON)), "--no-deps", "--no-header", "--no-annotate"]
    try:
        return _release_in(uv("pip", "compile", *options, "-", given=f"torch{condition}"), r"torch==(\d+)\.(\d+)\.(\d+)")
    except WitnessError as error:
        raise CannotRun(f"cannot find torch{condition} on PyPI: {error}") from error


def usual_releases() -> list[Release]:
    return sorted({oldest_supported(), pinned(), newest(f">={pinned()}")})


def _lowest_meant_by(text: str) -> Release:
    if not re.fullmatch(r"[0-9]{1,4}(\.[0-9]{1,4}){1,2}", text):
        raise CannotRun(f"{text!r} is no release; write one as 2.12.1 or 2.12, and a range as 2.10..2.16")
    release = _release_in(text, r"(\d+)\.(\d+)(?:\.(\d+))?")
    if release < oldest_supported():
        raise CannotRun(f"ampguard needs LibTorch {oldest_supported()} or later, and not {text}")
    return release


def one_release(text: str) -> Release:
    """A number with no patch level, such as 2.12, stands for the newest 2.12.x."""
    lowest = _lowest_meant_by(text)
    return newest(f"=={lowest}" if text.count(".") == 2 else f"=={lowest.major}.{lowest.minor}.*")


def _range(first: str, last: str) -> list[Release]:
    lowest, found = _lowest_meant_by(first), [one_release(last)]
    if found[0] < lowest:
        raise CannotRun(f"the range {first}..{last} runs backwards")
    while found[-1] > lowest:
        found.append(newest(f">={lowest},<{found[-1]}"))
    return found


def releases_named(text: str) -> list[Release]:
    """Returns the releases of a list such as 2.10..2.12,2.16.0, from the oldest to the newest."""
    releases: set[Release] = set()
    for part in text.split(","):
        first, is_range, last = part.strip().partition("..")
        releases.update(_range(first, last) if is_range else [one_release(first)])
    return sorted(releases)


def install(release: Release, cuda: bool) -> Path:
    """Returns the folder for LIBTORCH_ROOT."""
    try:
        packages = Environment.resolved(PYTHON, [f"torch=={release}"]).packages
        needed = tuple(package for package in packages if cuda or NEEDED_ON_A_CPU.match(package))
        return Environment(PYTHON, needed).prefix() / f"lib/python{PYTHON}/site-packages/torch"
    except WitnessError as error:
        raise CannotRun(f"cannot install torch=={release}: {error}") from error
