import sys
import time
from pathlib import Path

import pytest

from ..commands import ROOT, CheckFailed, output_of, run
from .command import ENVIRONMENTS, base_of_change
from .steps import steps_in


def python(code):
    return [sys.executable, "-c", f"import os, pathlib, sys, time\n{code}"]


def waiting_for(file):
    return python(f"for _ in range(3000):\n  if os.path.exists('{file}'): sys.exit()\n  time.sleep(0.01)\nsys.exit(1)")


def test_a_lane_runs_beside_the_foreground_and_each_step_is_timed(tmp_path, capfd):
    with steps_in(tmp_path) as steps:
        steps.start_lane([waiting_for("first"), ["touch", "second"], python("print('un' + 'seen')")])
        steps.run("touch", "first")
        steps.run(*waiting_for("second"))
    output = capfd.readouterr().out
    assert output.count("passed in ") == 5 and " s: touch second &" in output and "unseen" not in output


def test_a_failure_in_a_lane_fails_the_run_and_shows_its_output(tmp_path, capfd):
    with pytest.raises(CheckFailed, match="status 3"), steps_in(tmp_path) as steps:
        steps.start_lane([python("print('the ' + 'cause'); sys.exit(3)"), ["touch", "later"]])
    assert "the cause" in capfd.readouterr().out and not (tmp_path / "later").exists()


def test_a_failure_in_the_foreground_ends_the_lanes(tmp_path):
    began = time.monotonic()
    with pytest.raises(CheckFailed, match="status 1: false"), steps_in(tmp_path) as steps:
        sleeper = "pathlib.Path('part').write_text(str(os.getpid())); os.rename('part', 'pid'); time.sleep(60)"
        steps.start_lane([python(sleeper), ["touch", "later"]])
        steps.run(*waiting_for("pid"))
        steps.run("false")
    assert time.monotonic() - began < 50 and not (tmp_path / "later").exists()
    assert not Path("/proc", (tmp_path / "pid").read_text()).exists()


def test_every_environment_that_is_installed_ahead_exists():
    assert [name for name in ENVIRONMENTS if not (ROOT / f"tools/env/{name}.yml").exists()] == []


def test_the_change_begins_at_ci_base_or_at_main_or_a_day_ago(tmp_path, monkeypatch):
    def commit(day):
        date = {"GIT_COMMITTER_DATE": f"2020-01-{day:02} 12:00 +0000"}
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        run("git", *identity, "commit", "--quiet", "--allow-empty", "-m", "Work", folder=tmp_path, variables=date)
        return output_of("git", "rev-parse", "HEAD", folder=tmp_path)

    monkeypatch.delenv("CI_BASE", raising=False)
    run("git", "init", "--quiet", tmp_path)
    first = commit(1)
    assert base_of_change(tmp_path) == first
    older, on_main, _ = commit(3), commit(9), commit(9)
    assert base_of_change(tmp_path) == older
    run("git", "update-ref", "refs/remotes/origin/main", on_main, folder=tmp_path)
    assert base_of_change(tmp_path) == on_main
    monkeypatch.setenv("CI_BASE", first)
    assert base_of_change(tmp_path) == first
