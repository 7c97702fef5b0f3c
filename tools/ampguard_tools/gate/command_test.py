"""Wrong usage, and the script tools/gate, none of which may leave a pass behind."""

import os
import shlex
import subprocess
import sys

import pytest

from .fake_tree import REPOSITORY


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (["--baseline", ""], "empty value"),
        (["--baseline="], "empty value"),
        (["--results", ""], "empty value"),
        (["--history", ""], "empty value"),
        (["--project", ""], "empty value"),
        (["--require", ""], "'' is none of"),
        (["--require", "gpu"], "'gpu' is none of cpu, emulated, simulated, cuda"),
        (["--baseline", "mistyped.json"], "mistyped.json cannot be used: it does not exist"),
        (["--baseline", "a -h b"], "it does not exist"),
        (["--baseline", "newer.json"], "newer.json cannot be used: it has format 2"),
        (["--history", "lacking.json"], "lacking.json cannot be used: Object missing required field `required`"),
        (["--baseline", "a", "--baseline", "b"], "given twice"),
        (["--frobnicate"], "--frobnicate"),
        (["--ou", "elsewhere"], "--ou"),
        (["--repeat", "x"], "--repeat"),
        (["--repeat", "0"], "not between 1 and 1000"),
        (["--max-slowdown", "nan"], "not between 0 and 1"),
        (["--fleet", "fleet.toml"], "not allowed with"),
    ],
)
def test_no_usage_error_leaves_an_earlier_pass_or_loses_it(tree, slip, message):
    tree.second_is()
    tree.write("newer.json", '{"format": 2}')
    tree.write("lacking.json", '{"format": 1}')
    assert tree.judge() == 0
    assert tree.judge(*slip) == 2
    assert message in tree.output
    assert os.listdir("out") == ["verdict.previous"]
    assert tree.judge("--baseline", "out/verdict.json") == 0
    assert "changes" in tree.verdict


def test_results_that_do_not_exist_are_refused(tree):
    tree.second_is()
    assert tree.judge("--results", "nowhere") == 2
    assert "nowhere: it does not exist" in tree.output


@pytest.mark.parametrize("out", [["--out", "out"], ["--out=out"]])
def test_a_python_that_cannot_be_installed_leaves_no_pass(tree, out):
    tree.second_is()
    assert tree.judge() == 0
    tree.write_script("tools/env/python", "#!/bin/sh\nexit 2\n")
    assert subprocess.run(["tools/gate", *out], check=False).returncode == 2
    assert os.listdir("out") == ["verdict.previous"]


def test_the_script_runs_from_anywhere_and_help_withdraws_nothing(tree):
    tools, python = shlex.quote(str(REPOSITORY / "tools")), shlex.quote(sys.executable)
    tree.write_script("tools/env/python", f'#!/bin/sh\nPYTHONPATH={tools} exec {python} -B "$@"\n')
    tree.add()
    tree.second_is("regressed", reason="größe")

    def gate(*arguments):
        command = ["../tools/gate", "--require=cpu", "--results", ".", "--out", "../out", *arguments]
        return subprocess.run(command, cwd="results", env=os.environ | {"LC_ALL": "C"}, capture_output=True, check=False)

    blocked = gate()
    assert blocked.returncode == 1
    assert "größe".encode() in blocked.stdout
    helped = gate("--repeat", "x", "--help")
    assert helped.returncode == 0
    assert b"Exit status" in helped.stdout
    assert tree.verdict["verdict"] == "block"
