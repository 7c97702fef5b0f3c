import pytest

from . import bundle
from .commands import ROOT, CannotRun, installed, output_of, path_with, run

PROJECT = """cmake_minimum_required(VERSION 3.24)
project(user LANGUAGES CXX)
find_package(GTest CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(reproc++ CONFIG REQUIRED)
add_executable(user user.cc)
target_link_libraries(user PRIVATE reproc++)
"""
PROGRAM = """#include <reproc++/run.hpp>
int main(int, char** argv) { return reproc::run(argv + 1).first; }
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a bundle")
    bundle.lay_out(folder)
    return folder


@pytest.mark.parametrize("options", [[], ["--tests"]])
def test_its_sources_have_the_digest_of_the_checkout(folder, options):
    ours, theirs = (output_of(root / "tools/build/source_digest", *options) for root in (ROOT, folder / "source"))
    assert ours == theirs


def test_the_runner_starts_on_a_bare_python(folder):
    assert "--minutes" in output_of(installed("python-3.10") / "bin/python", "-ES", folder / "run", "--help")


def test_cmake_finds_the_libraries_and_a_program_starts_mpiexec_with_them(folder, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    (tmp_path / "user.cc").write_text(PROGRAM)
    tools = {"PATH": path_with(installed("cmake") / "bin")}
    options = [f"-DCMAKE_PREFIX_PATH={folder}/deps", "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--allow-shlib-undefined"]
    run("cmake", "-G", "Ninja", *options, ".", folder=tmp_path, variables=tools)
    run("ninja", folder=tmp_path, variables=tools)
    found = [line for line in (tmp_path / "CMakeCache.txt").read_text().splitlines() if f"_DIR:PATH={folder}/deps" in line]
    assert len(found) == 4
    assert "HYDRA" in output_of(tmp_path / "user", folder / "deps/bin/mpiexec", "--version")
    loaded = output_of("ldd", tmp_path / "user", folder / "deps/lib/libmpi.so", folder / "deps/lib/libgmock.so")
    assert "not found" not in loaded and str(installed("mpi").parent) not in loaded


def test_the_notice_names_every_pinned_library():
    pins = [
        line.split()[1].split("=")[0] for line in (ROOT / "tools/env/libraries.yml").read_text().splitlines() if "=" in line
    ]
    assert pins and [name for name in pins if f" {name} " not in (ROOT / "tools/offline/NOTICE").read_text()] == []


def test_refuses_a_bad_destination(tmp_path):
    with pytest.raises(CannotRun, match="there is no folder"):
        bundle.main([str(tmp_path / "nowhere/bundle.tar.gz")])
    with pytest.raises(SystemExit, match="2"):
        bundle.main([str(tmp_path / "bundle.zip")])
