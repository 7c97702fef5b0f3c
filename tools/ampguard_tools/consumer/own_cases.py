"""Follows docs/suite/own_cases.md with the last commit, outside the checkout: with bzlmod, WORKSPACE and CMake.

It then follows docs/library/failures.md in the same project, whose library and harness are built by then.
"""

import json
import shlex
import subprocess
from collections import Counter
from dataclasses import replace
from pathlib import Path

from ..commands import BAZEL, ROOT, CheckFailed, exit_with, parser_for, run, scratch_folder, succeeds
from ..markdown import Block, blocks_of
from .check import last_commit
from .offline_modules import bazelrc_for_stand_ins

PAGE = ROOT / "docs/suite/own_cases.md"
FAILURES_PAGE = ROOT / "docs/library/failures.md"
RECORDED_CASE = "nightly/root_of_zero"
PLAIN_CASE = "bugs/small_updates_vanish"
# The comment before a block ends in this if the block's commands have to fail.
RED = ", red"
WAYS = ["bzlmod", "workspace", "cmake"]
AMPGUARD = "third_party/ampguard"
# This is the reason for which the page's loop accepts its one failure.
LOOP_ACCEPTS = "Our models have no BatchNorm."
# git refuses a submodule with a file URL unless it is told otherwise.
ALLOW_FILE_URLS = {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "protocol.file.allow", "GIT_CONFIG_VALUE_0": "always"}


def script_for(way: str, blocks: list[Block], runs_our_cases: bool) -> str:
    """Joins the page's blocks for one way.

    The comment before a block says which way it is for. After a colon, it names the file that the block is.
    """
    wanted = {way, "all"} | ({"bazel"} if way != "cmake" else set()) | ({"ours"} if runs_our_cases else set())
    script = ""
    for block in blocks:
        kind, _, file = block.comment.partition(": ")
        if kind in wanted:
            script += f"printf %s {shlex.quote(block.text)} >{shlex.quote(file)}\n" if file else block.text
    return script


def scripts_around_the_red_test(way: str, blocks: list[Block]) -> tuple[str, str, str]:
    """Returns what comes before the test that has to fail, that test, and what comes after it."""
    red = [index for index, block in enumerate(blocks) if block.comment.endswith(RED)]
    unmarked = [replace(block, comment=block.comment.removesuffix(RED)) for block in blocks]
    parts = (unmarked[: red[0]], unmarked[red[0] : red[-1] + 1], unmarked[red[-1] + 1 :])
    before, test, after = (script_for(way, part, runs_our_cases=False) for part in parts)
    return before, test, after


def expect_text(file: Path, text: str) -> None:
    if text not in file.read_text(encoding="utf-8"):
        raise CheckFailed(f"{file.name} should say {text!r}, but says:\n{file.read_text(encoding='utf-8')[:4000]}")


def expect_failure(project: Path, *command: str) -> None:
    if succeeds(*command, folder=project):
        raise CheckFailed(f"this passes although the golden run's recipe has changed: {shlex.join(command)}")


def check_that_the_verdict_shows_the_loop(project: Path) -> None:
    loops = json.loads((project / "build-gate/verdict.json").read_bytes()).get("loops", {})
    scenarios = loops.get("team/our_loop", {}).get("cpu", {}).get("scenarios", {})
    statuses = Counter(scenario["status"] for scenario in scenarios.values())
    if statuses.keys() != {"right", "accepted", "not offered"} or statuses["accepted"] != 1:
        raise CheckFailed(f"the verdict should show the loop as the page describes it, but has {dict(statuses)}")
    expect_text(project / "build-gate/summary.md", "\n- team/our\\_loop")
    expect_text(project / "build-gate/report.html", LOOP_ACCEPTS)


def check_that_a_changed_recipe_blocks(way: str, project: Path) -> None:
    golden_run = project / "cases/models/forecaster.cc"
    golden_run.write_text(golden_run.read_text().replace("lr = 0.05", "lr = 0.06"))
    gate = [f"{AMPGUARD}/tools/gate", "--project", ".", "--require", "cpu", "--out", "build-gate"]
    gate += ["--results", "build-ampguard/results"]
    if way == "cmake":
        expect_failure(project, *gate, "--results", "build/results")
        expect_text(project / "build-gate/summary.md", "built from other sources")
    else:
        other_result = project / f"bazel-testlogs/cases/{PLAIN_CASE}/test.xml"
        before = other_result.read_bytes()
        expect_failure(project, f"{AMPGUARD}/tools/bazel", "test", "--test_output=summary", "//cases/...")
        if other_result.read_bytes() != before:
            raise CheckFailed(f"a change to the golden run has rerun {PLAIN_CASE}")
        expect_failure(project, *gate, "--results", "bazel-testlogs/cases")
        expect_text(project / "build-gate/report.html", "they part at step 2")


def expect_of(case: str, way: str, project: Path, status: str, reason: str = "") -> None:
    """Gives the gate that case's results alone, which saves building the others again. So it blocks in any case."""
    results = f"{'build/results' if way == 'cmake' else 'bazel-testlogs/cases'}/{case}"
    gate = [f"{AMPGUARD}/tools/gate", "--project", ".", "--require", "cpu", "--results", results, "--out", "build-gate"]
    subprocess.run(gate, cwd=project, stdout=subprocess.DEVNULL, check=False)
    cell = json.loads((project / "build-gate/verdict.json").read_bytes())["cases"][case]["cpu"]
    if cell["status"] != status or reason not in cell.get("reason", "").lower():
        raise CheckFailed(f"{case} should be {status}{reason and f', because of {reason}'}, but is {cell}")


def follow_the_page_on_failures(way: str, project: Path) -> None:
    before, red_test, after = scripts_around_the_red_test(way, blocks_of(FAILURES_PAGE))
    run("bash", "-euxc", before, folder=project)
    expect_text(project / f"cases/{RECORDED_CASE}.cc", "micro-batch 0, batch[0]: F32 [1, 4]")
    if succeeds("bash", "-euxc", red_test, folder=project):
        raise CheckFailed(f"{RECORDED_CASE} passes although the model has not been mended")
    expect_of(RECORDED_CASE, way, project, "regressed", "sqrt")
    run("bash", "-euxc", after, folder=project)
    expect_of(RECORDED_CASE, way, project, "verified")
    with (project / f"cases/{RECORDED_CASE}.safetensors").open("ab") as data:
        data.write(b"\0")
    expect_of(RECORDED_CASE, way, project, "missing")
    expect_text(project / "build-gate/report.html", f"cases/{RECORDED_CASE}.safetensors has changed")


def check_that_declared_data_and_flags_count(way: str, project: Path) -> None:
    """Declares a file outside cases/, and changes it once the case has run."""
    (project / "data").mkdir()
    (project / "data/limits.txt").write_text("1")
    if way == "cmake":
        lists = project / "CMakeLists.txt"
        lists.write_text(lists.read_text().replace("ampguard_add_cases()", "ampguard_add_cases(DATA data)"))
        run("cmake", "--build", "build", "--target", f"case.{PLAIN_CASE.replace('/', '.')}", folder=project)
        run("ctest", "--test-dir", "build", "-R", f"^{PLAIN_CASE}/", folder=project)
    else:
        (project / "data/BUILD").write_text('exports_files(["limits.txt"])\n')
        build = project / "cases/BUILD"
        build.write_text(build.read_text().replace("ampguard_cases(", 'ampguard_cases(data = ["//data:limits.txt"], '))
        run(f"{AMPGUARD}/tools/bazel", "test", "--linkopt=-Wl,-O1", f"//cases:{PLAIN_CASE}", folder=project)
    expect_of(PLAIN_CASE, way, project, "verified")
    if way != "cmake":
        expect_text(project / "build-gate/verdict.json", "-Wl,-O1")
    (project / "data/limits.txt").write_text("2")
    expect_of(PLAIN_CASE, way, project, "missing")
    expect_text(project / "build-gate/report.html", "data/limits.txt has changed")


def follow(way: str, scratch: Path, our_results: Path | None) -> None:
    project = scratch / way
    (project / "build-ampguard").mkdir(parents=True)
    if our_results:
        (project / "build-ampguard/results").symlink_to(our_results)
    if way == "bzlmod":
        (project / "user.bazelrc").write_text(bazelrc_for_stand_ins(scratch / "modules"))
    script = script_for(way, blocks_of(PAGE), runs_our_cases=our_results is None)
    try:
        run(
            "bash", "-euxc", script, folder=project, variables=last_commit() | ALLOW_FILE_URLS | {"CMAKE_GENERATOR": "Ninja"}
        )
        for case in ("models/forecaster", r"bugs/small\_updates\_vanish"):
            expect_text(project / "build-gate/summary.md", f"\n| {case} | verified")
        check_that_the_verdict_shows_the_loop(project)
        check_that_a_changed_recipe_blocks(way, project)
        follow_the_page_on_failures(way, project)
        check_that_declared_data_and_flags_count(way, project)
    finally:
        # Bazel leaves this link in each workspace in which it has built.
        for workspace in (project, project / AMPGUARD):
            if (workspace / "bazel-out").is_symlink():
                run(BAZEL, "clean", "--expunge", folder=workspace)


def main(arguments: list[str]) -> None:
    parser = parser_for("tools/consumer/own_cases", __doc__)
    parser.add_argument("--bzlmod-only", action="store_true", help="leave out WORKSPACE and CMake")
    parser.add_argument(
        "results",
        metavar="RESULTS",
        type=Path,
        nargs="?",
        help="take these in place of a run of ampguard's own cases and tests",
    )
    options = parser.parse_args(arguments)
    our_results = options.results and options.results.resolve(strict=True)
    with scratch_folder() as scratch:
        for way in WAYS[:1] if options.bzlmod_only else WAYS:
            follow(way, scratch, our_results)


if __name__ == "__main__":
    exit_with(main)
