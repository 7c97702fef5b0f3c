"""How the statuses of checks and tests become a verdict."""

import pytest

from .fake_tree import environment

PROGRAMS = ("kernels/step_test.cc", "lib/amp/scaler_test.cc")


def test_passes_what_is_verified_or_fixed_upstream(tree):
    tree.second_is("fixed upstream")
    assert tree.judge() == 0
    assert "PASS: 2 cases judged on cpu. This verdict says nothing about a GPU." in tree.output
    assert tree.verdict["verdict"] == "pass"
    assert 'failures="0" skipped="0" tests="2"' in tree.read("out/junit.xml")
    assert "| two/second | fixed upstream | not run | not run |" in tree.read("out/summary.md")
    assert '<a href="https://example.org/1"' in tree.read("out/report.html")


def test_excuses_a_bug_of_cuda_tensors_only_on_back_ends_without_them(tree):
    tree.second_is("does not apply")
    assert tree.judge() == 0
    assert tree.status("two/second") == "does not apply"
    for backend in ("simulated", "cuda"):
        tree.results(tree.record("one/first", backend), tree.record("two/second", backend, "does not apply"))
        assert tree.judge(require=backend) == 2
        assert f"every check applies on {backend}" in tree.output


@pytest.mark.parametrize("status", ["regressed", "not reproduced", "open", "not run"])
def test_blocks_on_each_bad_status_and_says_how_to_rerun(tree, status):
    tree.second_is(status)
    assert tree.judge() == 1
    assert tree.status("two/second") == status
    assert "tools/bazel test --nocache_test_results //cases:two/second --test_filter='*" in tree.output
    assert 'failures="1"' in tree.read("out/junit.xml")
    assert tree.judge("--allow-open") == (0 if status == "open" else 1)


def test_skipped_cuda_tests_block_until_another_runner_has_run_them(tree):
    tree.results(*tree.both("cpu"), *tree.both("cuda", "not run"))
    assert tree.gate("--results", "results") == 1
    assert "--config=gpu //cases:one/first" in tree.output
    tree.write("gpu/test.xml", tree.xml(*tree.both("cuda")))
    assert tree.judge("--results", "gpu", require="cuda,cpu") == 0


def test_never_takes_a_simulated_run_for_a_gpu_run(tree):
    tree.results(*tree.both("simulated"))
    assert tree.judge(require="simulated") == 0
    assert "This verdict says nothing about a GPU." in tree.output
    assert tree.judge(require="simulated,cuda") == 1
    assert tree.status("one/first", "cuda") == "missing"
    boasting = tree.record("two/second", "simulated", environment=environment("cuda"))
    tree.results(tree.record("one/first", "simulated"), boasting)
    assert tree.judge(require="simulated") == 2


def test_blocks_on_a_missing_case_check_or_back_end(tree):
    tree.results(tree.record("one/first"))
    assert tree.judge() == 1
    assert tree.status("two/second") == "missing"
    tree.second_is(checks=["a", "b"])
    assert tree.judge() == 1
    assert "missing in b" in tree.output
    tree.second_is()
    assert tree.judge(require="cpu,emulated") == 1


@pytest.mark.parametrize(
    ("test", "status"),
    [
        ('name="cases/two/second"><error message="exited with error code 139"/>', "crashed"),
        ('name="cases/two/second"><error message="exited with error code 142"/>', "timed out"),
        ('name="cases/two/second_shard_2/2"><error message="exited with error code 134"/>', "crashed"),
        ('name="two/second/cpu" classname="two/second/cpu"><failure message="SEGFAULT"/>', "crashed"),
        ('name="two/second/cpu" classname="two/second/cpu"><failure message="Timeout"/>', "timed out"),
        pytest.param(f'name="x_shard_{"1" * 1_000_000}"><error message="it is long"/>', "verified", id="a long name"),
        ('name="Sums/cuda" classname="Step"><failure message="a kernel test"/>', "verified"),
    ],
)
def test_blocks_on_crashes_and_timeouts_as_bazel_and_ctest_report_them(tree, test, status):
    tree.second_is()
    tree.write("results/ending.xml", f"<testsuite><testcase {test}</testcase></testsuite>")
    assert tree.judge() == 1
    assert tree.status("two/second") == status
    assert tree.status("one/first") == "verified"


def test_believes_a_failed_test_over_its_record(tree):
    before, mark, after = tree.xml(*tree.both()).rpartition("<properties>")
    tree.write("results/test.xml", f'{before}<failure message="a stray assertion"/>{mark}{after}')
    assert tree.judge() == 1
    assert tree.status("two/second") == "regressed"


def test_repeat_needs_that_many_real_runs_and_catches_a_flake(tree):
    tree.second_is()
    tree.write("results/copy.xml", tree.read("results/test.xml") + "\n")
    assert tree.judge("--repeat", 2) == 1
    assert "ran 1 of the 2 times" in tree.output
    tree.write("results/again.xml", tree.xml(*tree.both()))
    assert tree.judge("--repeat", 2) == 0
    tree.write("results/flake.xml", tree.xml(tree.record("two/second", "cpu", "regressed")))
    assert tree.judge("--repeat", 2) == 1
    assert tree.status("two/second") == "flaky"
    assert "--runs_per_test=10" in tree.output


def test_the_tests_are_judged_or_the_verdict_says_that_they_were_not(tree):
    tree.add(*PROGRAMS)
    tree.second_is()
    assert tree.judge() == 0
    assert "On cpu it covers the cases alone" in tree.output
    assert tree.verdict["cases_alone"] == ["cpu"]

    tree.write_program("kernels/step_test", {"Sums/cpu": "passed", "Sums/cuda": "not run"})
    assert tree.judge() == 1
    assert "lib/amp/scaler_test on cpu: missing" in tree.output
    for outcome in ("failed", "", "not run", "disabled"):
        for first, second in ((outcome, "passed"), ("passed", outcome)):
            tree.write_program("lib/amp/scaler_test", {"Grows/cpu": first, "Parses": second})
            assert tree.judge() == 1, (first, second)
            assert "//lib/amp:scaler_test --test_filter=" in tree.output
    tree.write_program("lib/amp/scaler_test", {"Grows/cpu": "passed", "Grows/emulated": "failed"})
    assert tree.judge() == 1
    tree.write_program("lib/amp/scaler_test", {"Grows/cpu": "passed", "Grows/emulated": "", "Parses": "passed"})
    assert tree.judge() == 0
    assert "2 cases and 2 test programs judged" in tree.output
    assert "alone" not in tree.output

    tree.write("lib/amp/scaler_test.cc", "// changed")
    assert tree.judge() == 2


def test_a_skipped_test_blocks_only_if_it_could_not_run(tree):
    tree.add("kernels/step_test.cc")
    tree.second_is()
    tree.write_program("kernels/step_test", {"Sums/cpu": "passed", "Copies/cpu": "skipped"})
    assert tree.judge() == 0
    tree.write_program("kernels/step_test", {"Sums/cpu": "passed", "Copies/cpu": "not run"})
    assert tree.judge() == 1
    assert "kernels/step_test on cpu: not run: no GPU" in tree.output


def test_the_simulators_tests_are_needed_only_where_there_is_a_simulator(tree):
    tree.add("kernels/step_test.cc", "simulator/stream_test.cc")
    tree.results(*tree.both("cpu"), *tree.both("simulated"))
    tree.write_program("kernels/step_test", {"Sums/cpu": "passed", "Sums/simulated": "passed"})
    assert tree.judge() == 0
    assert tree.judge(require="simulated") == 1
    assert "simulator/stream_test on simulated: missing" in tree.output


def test_judges_a_thousand_cases(tree):
    names = [f"many/case{number}" for number in range(998)]
    tree.add(*(f"cases/{name}.cc" for name in names))
    for name in ("one/first", "two/second", *names):
        tree.write(f"results/{name}.xml", tree.xml(*(tree.record(name, each) for each in ("cpu", "emulated", "cuda"))))
    assert tree.judge(require="cpu,emulated,cuda") == 0
    assert "PASS: 1000 cases" in tree.output
