import pytest

from .fetch_verdicts import main

BOTH = "--baseline\nearlier ones/1.json\n--history\nearlier ones/1.json\nearlier ones/2.json\n"


@pytest.mark.parametrize(
    ("gh", "status", "printed"),
    [
        (None, 2, ""),
        ("exit 4", 2, ""),
        ("[ $2 = list ] && echo v2", 2, ""),
        ("exit 0", 0, ""),
        (r"[ $2 != list ] || printf 'v2\nv1\n'", 0, BOTH),
    ],
)
def test_succeeds_without_a_baseline_only_before_the_first_release(tmp_path, monkeypatch, capsys, gh, status, printed):
    if gh:
        (tmp_path / "gh").write_text(f"#!/bin/sh\n{gh}\n")
        (tmp_path / "gh").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert main(["earlier ones"]) == status
    assert capsys.readouterr().out == printed
