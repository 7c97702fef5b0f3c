"""A fleet's environments and its quarantine."""

from datetime import UTC, datetime

import pytest

from .fake_tree import REPOSITORY, TESTDATA, days_from_now, environment, failed_process

SOON = days_from_now(30)[:10]
ENVIRONMENTS = """
[environments.old]
backend = 'cuda'
gpu = 'A10'
libtorch = '2.10'
[environments.new]
backend = 'cuda'
gpu = 'h100'
"""


def quarantine(until, more="case = 'two/second'\ncheck = 'a'"):
    return f"{ENVIRONMENTS}[[quarantine]]\nreason = 'a <driver> bug'\nuntil = {until}\n{more}\n"


def run_on(tree, folder, gpu, libtorch, second="verified"):
    def change(record):
        status = second if record["case"] == "two/second" else "verified"
        return {"environment": environment(gpus=[gpu], libtorch=libtorch), "status": status}

    tree.write_runner(f"results/{folder}", "cuda", change)


def run_both(tree, second_on_new="verified"):
    run_on(tree, "a", "NVIDIA A10", "2.10.0")
    run_on(tree, "b", "NVIDIA H100 80GB HBM3", "2.16.0", second_on_new)


def judge_fleet(tree, text, *more):
    tree.write("fleet.toml", text)
    return tree.gate(*more, "--fleet", "fleet.toml", "--results", "results")


def test_needs_each_of_its_environments(tree):
    run_both(tree)
    assert judge_fleet(tree, ENVIRONMENTS) == 0
    assert tree.verdict["required"] == ["old", "new"]
    for gpu, libtorch in (("NVIDIA A100", "2.10.0"), ("NVIDIA A10", "2.100.0")):
        run_on(tree, "a", gpu, libtorch)
        assert judge_fleet(tree, ENVIRONMENTS) == 1
        assert "2 cases: missing on old\n" in tree.output


def test_a_failure_in_one_environment_is_not_flaky(tree):
    run_both(tree, "regressed")
    assert judge_fleet(tree, ENVIRONMENTS) == 1
    assert (tree.status("two/second", "old"), tree.status("two/second", "new")) == ("verified", "regressed")
    assert tree.judge(require="cuda") == 1
    assert (
        "regressed in a: it fails with LibTorch 2.16.0, GPU NVIDIA H100 80GB HBM3, and passes with LibTorch 2.10"
        in tree.output
    )


@pytest.mark.parametrize(("folder", "on_old"), [("results/b", "verified"), ("results", "crashed")])
def test_a_crash_counts_where_its_runner_does_or_else_everywhere(tree, folder, on_old):
    run_both(tree)
    tree.write(f"{folder}/ctest.xml", failed_process("one/first/cuda", "SEGFAULT"))
    assert judge_fleet(tree, ENVIRONMENTS) == 1
    assert (tree.status("one/first", "old"), tree.status("one/first", "new")) == (on_old, "crashed")


@pytest.mark.parametrize(("outcome", "status"), [("passed", "verified"), ("failed", "regressed"), ("", "missing")])
def test_a_test_with_no_libtorch_or_no_back_end_belongs_to_its_runner(tree, outcome, status):
    tree.add("kernels/step_test.cc")
    run_both(tree)
    for runner, gpu, parses in (("results/a", "NVIDIA A10", "passed"), ("results/b", "NVIDIA H100", outcome)):
        outcomes = {"Sums/cuda": "passed", "Parses": parses}
        tree.write_program("kernels/step_test", outcomes, runner, environment=environment(gpus=[gpu], libtorch=""))
    by_version = "[environments]\nold = {backend = 'cuda', libtorch = '2.10'}\nnew = {backend = 'cuda', libtorch = '2.16'}"
    for fleet in (ENVIRONMENTS, by_version):
        assert judge_fleet(tree, fleet) == (0 if outcome == "passed" else 1)
        cells = tree.verdict["tests"]["kernels/step_test"]
        assert (cells["old"]["status"], cells["new"]["status"]) == ("verified", status)


def test_a_quarantine_excuses_one_check_until_its_date(tree):
    run_both(tree, "regressed")
    tree.write("results/b/ctest.xml", failed_process("two/second/cuda", "Failed"))
    assert judge_fleet(tree, quarantine(SOON)) == 0
    assert "of which 1 failing in quarantine" in tree.output
    assert "a &lt;driver&gt; bug" in tree.read("out/report.html")
    assert f"until {SOON}" in tree.read("out/summary.md")
    assert '<skipped message="regressed, in quarantine' in tree.read("out/junit.xml")
    assert tree.verdict["quarantine"][0]["state"] == "excuses a failure"

    today = str(datetime.now(UTC).date())
    assert judge_fleet(tree, quarantine(today)) == (0 if tree.verdict["date"].startswith(today) else 1)
    assert judge_fleet(tree, quarantine("2020-01-01")) == 1
    assert "a quarantine expired" in tree.output
    assert "two/second: regressed on new" in tree.output
    for other in ("case = 'two/second'\ncheck = 'a'\nenvironment = 'old'", "case = 'one/first'\ncheck = 'a'"):
        assert judge_fleet(tree, quarantine(SOON, other)) == 1


def test_a_quarantine_excuses_no_crash_and_no_missing_result(tree):
    run_both(tree, "regressed")
    tree.write("results/b/ctest.xml", failed_process("two/second/cuda", "SEGFAULT"))
    assert judge_fleet(tree, quarantine(SOON)) == 1
    tree.remove("results/b/ctest.xml", "results/b/cases/two")
    assert judge_fleet(tree, quarantine(SOON)) == 1


def test_a_failed_check_explains_only_its_own_runners_failed_process(tree):
    run_both(tree, "regressed")
    run_on(tree, "b2", "NVIDIA H100 PCIe", "2.16.0")
    tree.write("results/b2/ctest.xml", failed_process("two/second/cuda", "Failed"))
    assert judge_fleet(tree, quarantine(SOON)) == 1


@pytest.mark.parametrize("mistyped", ["case = 'two/second'\ncheck = 'b'", "case = 'two/secnd'\ncheck = 'a'"])
def test_a_quarantine_that_names_no_check_blocks(tree, mistyped):
    run_both(tree)
    assert judge_fleet(tree, quarantine(SOON, mistyped)) == 1
    assert "a quarantine names no check" in tree.output


def test_reads_its_file_as_editors_save_it(tree):
    run_both(tree)
    assert judge_fleet(tree, '\ufeff# größe\r\n[environments.any] \r\n\tbackend = "cuda"  # any GPU\r\n\r\n') == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no [environments.<name>]"),
        ("[environments.a]\nbackend = 'cuda'\nlibtorch = 2.10", "[environments.a]: libtorch has to be in quotes"),
        ("[environments.a]\nbackend = 'cuda'\nlibtorch = 'new'", "libtorch is a version such as"),
        ("[environments.a]\nbackend = 'cuda'\nGPU = 'T4'", "[environments.a]: 'GPU' is none of"),
        ("[environments.a]\nbackend = 'cuda'\ngpu = ' '", "gpu is empty"),
        ("[environments.a]\nbackend = 'gpu'", "no back end named gpu"),
        ("[environments.a]\nbackend = 'simulated'\ngpu = 'T4'", "only cuda runs on a GPU"),
        ("[environments.a]\n[environments.a]", "line 2"),
        ("[environments]\nbackend = 'cuda'", "expected a table with backend"),
        (f"{ENVIRONMENTS}[quarantine]", "begins with [[quarantine]]"),
        (quarantine("'soon'"), "[[quarantine]] number 1: until has to be a date"),
        (quarantine("2999-01-01T10:00:00"), "until has to be a date"),
        (quarantine(SOON, "case = 'two/second'"), "check is missing"),
        (quarantine(SOON, "case = 'a'\ncheck = 'a'\nenvironment = 'c'"), "no environment named c"),
    ],
)
def test_names_each_mistake_in_its_file(tree, text, message):
    run_both(tree)
    assert judge_fleet(tree, text) == 2
    assert message in tree.output


def test_reads_a_stored_fleet(tree):
    run_both(tree)
    assert judge_fleet(tree, (TESTDATA / "fleet_v1.toml").read_bytes()) == 1
    assert tree.status("one/first", "gpu") == "verified"


def test_compares_with_a_stored_verdict_of_a_fleet(tree):
    run_both(tree, "open")
    assert judge_fleet(tree, ENVIRONMENTS, "--allow-open", "--baseline", TESTDATA / "verdict_v1_fleet.json") == 1
    assert tree.verdict["changes"]["newly_failing"] == ["two/second on new"]
    assert tree.verdict["changes"]["removed_checks"] == ["gone of one/first"]


def test_our_own_fleet_is_met_by_ci_and_a_runner_with_its_own_wheel(tree):
    ours = (REPOSITORY / "fleet.toml").read_bytes()
    for backend in ("cpu", "emulated", "simulated"):
        tree.write_runner(f"results/{backend}", backend)
    assert judge_fleet(tree, ours) == 1
    run_on(tree, "offline", "NVIDIA H100 80GB HBM3", "2.11.0")
    assert judge_fleet(tree, ours) == 0
