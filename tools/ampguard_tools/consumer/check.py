"""Builds and runs the programs of tools/consumer in a project outside the checkout, in one of three ways.

Only `package` is told where MPI is, and runs ranks.cc. The other two take the last commit by its git URL, build everything
with -ffast-math, and run fast_math.cc.
"""

import os
import shutil
from pathlib import Path

from ..commands import BAZEL, ROOT, CheckFailed, exit_with, installed, output_of, parser_for, run, scratch_folder
from ..markdown import blocks_of
from ..rendering import render

# .bazelrc explains these.
PRECOMPILE = ["--@ampguard//:precompile", "--force_pic", "--repo_env=BAZEL_CXXOPTS=-std=c++20:-idirafter/proc/self/cwd"]


def last_commit() -> dict[str, str]:
    """Returns the variables by which the manual's commands name ampguard's repository."""
    return {"AMPGUARD_URL": ROOT.as_uri(), "AMPGUARD_COMMIT": output_of("git", "rev-parse", "HEAD", folder=ROOT)}


def libtorch() -> str:
    return os.environ.get("LIBTORCH_ROOT") or str(installed("libtorch-cpu"))


def from_package(project: Path, archive: Path) -> None:
    (project / "prefix").mkdir()
    run("tar", "-xzf", archive.resolve(), "-C", project / "prefix", "--strip-components=1")
    (project / "CMakeLists.txt").write_text(render("consumer/CMakeLists.txt"))
    places = {"LIBTORCH_ROOT": libtorch(), "CMAKE_PREFIX_PATH": project / "prefix", "AMPGUARD_MPI_ROOT": installed("mpi")}
    options = [f"-D{name}={place}" for name, place in places.items()]
    run("cmake", "-S", ".", "-B", "build", "-G", "Ninja", "--no-warn-unused-cli", *options, folder=project)
    run("cmake", "--build", "build", folder=project)
    run("build/train", folder=project)
    if "libmpi" in output_of("ldd", project / "build/train"):
        raise CheckFailed("a program for one process links MPI")
    on_loopback = ["-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo"]
    in_memory = {"UCX_TLS": "self,sm", "FI_PROVIDER": "shm"}
    run(ROOT / "tools/mpiexec", *on_loopback, "-n", "2", "build/ranks", folder=project, variables=in_memory)


def first_program(language: str) -> str:
    return "".join(block.text for block in blocks_of(ROOT / "docs/library/first_program.md") if block.language == language)


def with_fetch_content(project: Path) -> None:
    (project / "CMakeLists.txt").write_text(render("consumer/first_program.cmake", from_the_page=first_program("cmake")))
    (project / "train.cc").write_text(first_program("cpp"), encoding="utf-8")
    variables = last_commit() | {"CMAKE_GENERATOR": "Ninja", "CXXFLAGS": "-ffast-math", "LIBTORCH_ROOT": libtorch()}
    run("bash", "-ec", first_program("sh"), folder=project, variables=variables)
    run("build/fast_math", folder=project)


def with_bazel(project: Path, precompile: bool) -> None:
    programs = ["train", "fast_math"]
    (project / "WORKSPACE").write_text(render("consumer/WORKSPACE", **last_commit()))
    (project / "BUILD").write_text(render("consumer/BUILD", programs=programs))
    options = ["--noenable_bzlmod", "--incompatible_strict_action_env", "--copt=-ffast-math", "--linkopt=-ffast-math"]
    try:
        for program in programs:
            run(BAZEL, "run", *options, *(PRECOMPILE if precompile else []), f"//:{program}", folder=project)
    finally:
        run(BAZEL, "clean", "--expunge", folder=project)


def main(arguments: list[str]) -> None:
    parser = parser_for("tools/consumer/check", __doc__)
    ways = parser.add_subparsers(dest="way", required=True)
    ways.add_parser("package", help="from a CPack archive").add_argument("archive", metavar="FILE.tar.gz", type=Path)
    ways.add_parser("fetch", help="with FetchContent, as docs/library/first_program.md says")
    ways.add_parser("bazel", help="as a Bazel repository").add_argument(
        "--precompile", action="store_true", help="quicker, but does not show that each folder includes what it needs"
    )
    options = parser.parse_args(arguments)
    with scratch_folder() as project:
        for source in (ROOT / "tools/consumer").glob("*.cc"):
            shutil.copy(source, project)
        if options.way == "package":
            from_package(project, options.archive)
        elif options.way == "fetch":
            with_fetch_content(project)
        else:
            with_bazel(project, options.precompile)


if __name__ == "__main__":
    exit_with(main)
