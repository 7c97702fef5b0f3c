"""Runs clang-tidy on the C++ sources that changed since they last passed on this machine.

A header counts as part of the source beside it that has its name, or else of the first source that includes it.
"""

import argparse
import hashlib
import os
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .commands import ROOT, CannotRun, cache, exit_with, installed, output_of, parser_for, run, scratch_folder, tree_files
from .tidy_batches import Batch, in_batches

CPP_ENDINGS = (".cc", ".h", ".cu", ".cuh", ".inc")
# The side of these that is for CUDA is checked, against the simulator's headers.
WITH_CUDA = ("nccl_engine.cc", "cuda_stream.cc")


class Sources:
    """The project's C++ files, and which of them includes which."""

    def __init__(self, root: Path) -> None:
        names = [name for name in tree_files(root) if name.endswith(CPP_ENDINGS)]
        self.text = {name: (root / name).read_text(encoding="utf-8-sig") for name in names}
        self.included = {name: self._included_by(name) for name in names if name.endswith(".cc")}

    def _included_by(self, source: str) -> set[str]:
        found, waiting = set(), [source]
        while waiting:
            for written in re.findall(r'^#include ["<](.+?)[">]', self.text.get(waiting.pop(), ""), re.MULTILINE):
                stand_in = f"simulator/cuda/include/{written}"
                name = stand_in if stand_in in self.text else re.sub("^ampguard/", "lib/", written)
                if name not in found:
                    found.add(name)
                    waiting.append(name)
        return found

    def uses_libtorch(self, source: str) -> bool:
        return any(name.startswith(("torch/", "ATen/", "c10/")) for name in self.included[source])

    def with_their_headers(self) -> dict[str, list[str]]:
        files = {source: [source] for source in self.included}
        for header in sorted(self.text.keys() - files.keys()):
            users = [source for source, included in self.included.items() if header in included]
            beside = str(Path(header).with_suffix(".cc"))
            if users:
                files[beside if beside in users else users[0]].append(header)
        return files


def host_flags() -> list[str]:
    script = 'source "$0" && require_gxx && clang_host_flags'
    return output_of("bash", "-c", script, ROOT / "tools/env/common.sh").split()


class Tidy:
    def __init__(self, root: Path, sources: Sources, scratch: Path) -> None:
        self.root, self.sources, self.scratch = root, sources, scratch
        self.precompiled = scratch / "libtorch.pch"
        (scratch / "ampguard").symlink_to(root / "lib")
        libtorch = installed("libtorch-cpu")
        prefixes = [installed("libraries"), installed("mpi"), libtorch, libtorch / "include/torch/csrc/api"]
        self.flags = [*host_flags(), "-std=c++20", "-DNDEBUG", '-DAMPGUARD_MPIEXEC="mpiexec"']
        self.flags += ["-I.", f"-I{scratch}", "-Isimulator/cuda/include", *(f"-isystem{each}/include" for each in prefixes)]

    def precompile(self) -> None:
        header = self.precompiled.with_suffix(".h")
        header.write_text("#include <torch/torch.h>\n#include <nlohmann/json.hpp>\n")
        options = ["-xc++-header", "-fpch-instantiate-templates"]
        run(installed("lint") / "bin/clang", *self.flags, *options, header, "-o", self.precompiled, folder=self.root)

    def findings_in(self, names: list[str]) -> str:
        """Returns clang-tidy's output, or nothing if the sources pass."""
        batch = Batch.of({name: self.sources.text[name] for name in names})
        file = self.scratch / names[0].replace("/", ".") if len(names) > 1 else Path(names[0])
        if len(names) > 1:
            file.write_text(batch.text, encoding="utf-8")
        flags = self.flags + (["-DAMPGUARD_WITH_CUDA"] if names[0].endswith(WITH_CUDA) else [])
        if self.precompiled.exists() and any(map(self.sources.uses_libtorch, names)):
            flags += ["-include-pch", str(self.precompiled)]
        command = [
            str(installed("lint") / "bin/clang-tidy"),
            "--quiet",
            "--config-file=.clang-tidy",
            str(file),
            "--",
            *flags,
        ]
        done = subprocess.run(command, cwd=self.root, capture_output=True, encoding="utf-8", errors="replace", check=False)
        output = (done.stdout + done.stderr or f"clang-tidy crashed on {', '.join(names)}\n") if done.returncode else ""
        return (batch.located(output, file) if len(names) > 1 else output).replace(f"{self.scratch}/ampguard/", "lib/")


def stamp_for(root: Path, files: list[str]) -> Path:
    """Names the file in the cache whose presence says that `files`, as they are, have passed."""
    content = b"".join((root / name).read_bytes() for name in [".clang-tidy", "tools/env/lint.yml", *files])
    return cache() / "tidy" / hashlib.sha256(content).hexdigest()[:32]


def changed_since(root: Path, commit: str) -> set[str]:
    changed = output_of("git", "diff", "-z", "--name-only", "--no-renames", commit, "--", folder=root)
    return {
        *changed.split("\0"),
        *output_of("git", "ls-files", "-z", "--others", "--exclude-standard", folder=root).split("\0"),
    }


def pending_sources(root: Path, sources: Sources, everything: bool, since: str | None) -> dict[str, Path]:
    """Returns the sources to check, each with its stamp."""
    changed = changed_since(root, since) if since else None
    pending = {}
    for source, files in sources.with_their_headers().items():
        stamp = stamp_for(root, files)
        is_as_at_commit = changed is not None and changed.isdisjoint([".clang-tidy", *files])
        if everything or not (stamp.exists() or is_as_at_commit):
            pending[source] = stamp
    return pending


def passes(root: Path, everything: bool, since: str | None) -> bool:
    sources = Sources(root)
    stamps = pending_sources(root, sources, everything, since)
    batches = in_batches({source: sources.text[source] for source in stamps if not source.endswith(WITH_CUDA)})
    batches += [[source] for source in stamps if source.endswith(WITH_CUDA)]
    print(f"clang-tidy: {len(stamps)} of {len(sources.included)} sources, in {len(batches)} batches", flush=True)
    if not batches:
        return True
    (cache() / "tidy").mkdir(exist_ok=True)

    def check(batch: list[str]) -> bool:
        started = time.monotonic()
        findings = tidy.findings_in(batch)
        print(f"{findings}clang-tidy: {time.monotonic() - started:3.0f} s for {len(batch)} from {batch[0]} on", flush=True)
        for source in batch:
            if findings:
                stamps[source].unlink(missing_ok=True)
            else:
                stamps[source].touch()
        return not findings

    with scratch_folder() as scratch, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        tidy = Tidy(root, sources, scratch)
        # Precompiling takes as long as reading the headers two or three times.
        if sum(any(map(sources.uses_libtorch, batch)) for batch in batches) > 3:
            tidy.precompile()
        passed = list(pool.map(check, batches))
    return all(passed)


def commit_named(text: str) -> str:
    try:
        return output_of("git", "rev-parse", "--verify", "--quiet", "--end-of-options", f"{text}^{{commit}}", folder=ROOT)
    except subprocess.CalledProcessError:
        raise CannotRun(f"--since needs a commit, not {text!r}") from None


def add_scope_options(parser: argparse.ArgumentParser) -> None:
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument("--all", action="store_true", help="run clang-tidy on every file, even those that have passed here")
    scope.add_argument(
        "--since", metavar="COMMIT", type=commit_named, help="clang-tidy also passes over files that are as at this commit"
    )


def main(arguments: list[str]) -> int:
    parser = parser_for("ampguard_tools.tidy", __doc__)
    add_scope_options(parser)
    options = parser.parse_args(arguments)
    return 0 if passes(ROOT, options.all, options.since) else 1


if __name__ == "__main__":
    exit_with(main)
