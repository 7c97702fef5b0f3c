"""Packs the working tree's sources and the small dependencies for a runner with no network. See docs/suite/releasing.md."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from .commands import ROOT, CannotRun, exit_with, installed, output_of, parser_for, run, scratch_folder

# Bazel's files and the pins are of no use on the runner, but they are part of the digest that the results have to carry.
SOURCES = ["*.bazelrc", ".bazelversion", "BUILD", "WORKSPACE", "MODULE.bazel", "CMakeLists.txt", "cmake"]
SOURCES += ["kernels", "simulator", "lib", "harness", "cases", "tools/bazel", "tools/bench", "tools/build", "tools/env"]

# tools/offline/NOTICE names the licence of each.
LIBRARIES = ["include/gtest", "include/gmock", "lib/cmake/GTest", "lib/libgtest*", "lib/libgmock*"]
LIBRARIES += ["include/reproc*", "lib/cmake/reproc*", "lib/libreproc*", "include/CLI", "share/cmake/CLI11"]
LIBRARIES += ["include/hwy", "include/nlohmann"]
# conda-forge's libraries need a newer C++ library than the runner may have.
LIBRARIES += ["lib/libstdc++.so.*", "lib/libgcc_s.so.1", "share/licenses"]


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    found = {pattern: sorted(folder.glob(pattern)) for pattern in patterns}
    if missing := [pattern for pattern, paths in found.items() if not paths]:
        raise CannotRun(f"the bundle needs {missing[0]}, which is not in {folder}")
    return [path for paths in found.values() for path in paths]


def copy(origin: Path, patterns: Iterable[str], destination: Path, *, follow_links: bool = False) -> None:
    for path in matching(origin, patterns):
        target = destination / path.relative_to(origin)
        target.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            shutil.copytree(path, target, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(path, target, follow_symlinks=follow_links)


def copy_runner(bundle: Path) -> None:
    copy(ROOT / "tools/offline", ["run", "NOTICE"], bundle)
    copy(ROOT / "tools", ["ampguard_tools/__init__.py", "ampguard_tools/offline/*.py"], bundle)
    for test in list(bundle.glob("ampguard_tools/offline/*_test.py")):
        test.unlink()


def copy_mpi(deps: Path) -> None:
    """Takes MPICH and what it loads from its prefix, which find each other by relative paths.

    UCX's plug-ins are left out, because they are for networks.
    """
    mpi = installed("mpi")
    copy(mpi, ["include/mpi*.h", "lib/libmpi.so*"], deps)
    copy(mpi, ["bin/mpiexec", "bin/hydra_pmi_proxy"], deps, follow_links=True)
    listing = output_of("ldd", mpi / "lib/libmpi.so", mpi / "bin/mpiexec")
    loaded = {f"lib/{name}" for name in re.findall(rf"(\S+) => {re.escape(str(mpi))}/", listing)}
    copy(mpi, [name for name in loaded if not (deps / name).exists()], deps, follow_links=True)


def lay_out(bundle: Path) -> None:
    copy(ROOT, SOURCES, bundle / "source")
    copy_runner(bundle)
    copy(installed("libraries"), LIBRARIES, bundle / "deps")
    copy_mpi(bundle / "deps")


def main(arguments: list[str]) -> None:
    parser = parser_for("tools/bundle", __doc__)
    parser.add_argument("archive", metavar="FILE.tar.gz", type=Path)
    archive = parser.parse_args(arguments).archive
    if not archive.name.endswith(".tar.gz"):
        parser.error("the file's name has to end in .tar.gz")
    if not archive.parent.is_dir():
        raise CannotRun(f"there is no folder {archive.parent}")
    with scratch_folder() as scratch:
        lay_out(scratch / "ampguard-bundle")
        run("tar", "--owner=0", "--group=0", "-czf", "bundle.tar.gz", "ampguard-bundle", folder=scratch)
        shutil.move(scratch / "bundle.tar.gz", archive)
    print(f"{archive}: {archive.stat().st_size / 1e6:.0f} MB. On the runner: tar -xzf it, then ampguard-bundle/run")


if __name__ == "__main__":
    exit_with(main)
