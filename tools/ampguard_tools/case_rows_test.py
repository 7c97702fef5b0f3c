from .case_rows import page_for


def test_groups_rows_by_family_and_counts_golden_runs_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("XML_OUTPUT_FILE", "the caller's")
    programs = [tmp_path / name for name in ("scaler/b", "golden/lstm", "scaler/a")]
    for program in programs:
        program.parent.mkdir(exist_ok=True)
        program.write_text(f'#!/bin/sh\necho "| {program.name} $1 {{{{ é }}}}$XML_OUTPUT_FILE |"\n', encoding="utf-8")
        program.chmod(0o755)
    lines = page_for(programs).splitlines()
    assert lines[0] == "# The 2 cases and 1 golden runs"
    assert [line for line in lines if line.startswith("##") or "--row" in line] == [
        "## golden",
        "| lstm --row {{ é }} |",
        "## scaler",
        "| a --row {{ é }} |",
        "| b --row {{ é }} |",
    ]
