from .case_rows import main, page_for


def test_groups_rows_by_family_and_counts_audits_and_golden_runs_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("XML_OUTPUT_FILE", "the caller's")
    programs = [tmp_path / name for name in ("scaler/b", "golden/lstm", "scaler/a", "audits/norms")]
    for program in programs:
        program.parent.mkdir(exist_ok=True)
        program.write_text(f'#!/bin/sh\necho "| {program.name} $1 {{{{ é }}}}$XML_OUTPUT_FILE |"\n', encoding="utf-8")
        program.chmod(0o755)
    lines = page_for(programs).splitlines()
    assert lines[0] == "# The 2 cases, 1 audits and 1 golden runs"
    assert [line for line in lines if line.startswith("##") or "--row" in line] == [
        "## audits",
        "| norms --row {{ é }} |",
        "## golden",
        "| lstm --row {{ é }} |",
        "## scaler",
        "| a --row {{ é }} |",
        "| b --row {{ é }} |",
    ]


def test_a_loop_is_no_case_and_lists_the_scenarios(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    loop = 'if [ "$1" = --scenarios ]; then echo "## {{ é }}"; else echo; fi'
    scripts = {"cases/loops/trainer": loop, "cases/scaler/a_loop": loop, "cases/scaler/b": "echo '| b |'"}
    for name, script in scripts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n", encoding="utf-8")
        (tmp_path / name).chmod(0o755)
    main(list(scripts))
    page = capsys.readouterr().out
    assert page.startswith("# The 1 cases, 0 audits and 0 golden runs") and page.endswith("---|\n| b |\n") and "loops" not in page
    main([*scripts, "--scenarios"])
    page = capsys.readouterr().out
    assert page.startswith("# The scenarios\n") and page.endswith(".\n\n## {{ é }}\n")
