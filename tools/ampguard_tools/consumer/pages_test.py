"""The consumer checks take minutes, so this checks quickly that they can still follow their pages."""

import pytest

from ..commands import run
from ..markdown import Block, blocks_of
from .check import first_program
from .own_cases import FAILURES_PAGE, LOOP_ACCEPTS, PAGE, RECORDED_CASE, WAYS, script_for, scripts_around_the_red_test


def test_a_script_writes_files_verbatim_and_runs_the_commands_of_its_way(tmp_path):
    text = "it's $HOME `true` %s \\n\nFILE\n"
    blocks = [Block("bazel: a file", "python", text)]
    blocks += [Block(kind, "sh", f"touch {kind or 'unmarked'}\n") for kind in ("all", "bzlmod", "cmake", "ours", "")]
    run("bash", "-euc", script_for("bzlmod", blocks, runs_our_cases=False), folder=tmp_path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a file", "all", "bzlmod"]
    assert (tmp_path / "a file").read_text() == text


@pytest.mark.parametrize("way", WAYS)
def test_each_way_through_the_page_on_own_cases_ends_at_the_gate(way):
    script = script_for(way, blocks_of(PAGE), runs_our_cases=True)
    run("bash", "-nc", script)
    assert script.index("tools/new_case") < script.index("\nresults=") < script.index("tools/gate --project")
    assert script.index("--loop team/our_loop") < script.index(LOOP_ACCEPTS) < script.index("\nresults=")


@pytest.mark.parametrize("way", WAYS)
def test_each_way_through_the_page_on_failures_is_red_before_the_mend(way):
    before, red_test, after = scripts = scripts_around_the_red_test(way, blocks_of(FAILURES_PAGE))
    for script in scripts:
        run("bash", "-nc", script)
    assert before.index("record_failures_to") < before.index("/explain failures/") < before.index(f"{RECORDED_CASE} --from")
    assert RECORDED_CASE in red_test and ("ctest" in red_test) == (way == "cmake") != ("bazel" in red_test)
    assert after.startswith("sed ") and after.splitlines()[-1] == red_test.splitlines()[-1]


def test_the_first_program_has_its_three_parts():
    assert "FetchContent_Declare" in first_program("cmake")
    assert first_program("cpp").count("int main(") == 1
    assert "build/train" in first_program("sh")
