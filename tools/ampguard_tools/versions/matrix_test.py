"""Runs tools/matrix with the fakes of conftest.py."""

import pytest

from . import options, releases
from .matrix import main

TWO = ("--releases", "2.10.0,2.16.0")


def tried(repository):
    return [(call["release"], *call["cases"]) for call in repository.calls]


def test_the_matrix_has_counts_and_a_row_for_each_check_that_differs_or_is_not_green(repository):
    repository.write("cases/a/steady.cc", "{'cpu': 'does not apply'}")
    repository.write("cases/a/mended.cc", "'fixed upstream' if v >= (2, 12) else 'verified'")
    repository.write("cases/b/breaks.cc", "{'cpu': 'regressed'} if v >= (2, 16) else 'verified'")
    repository.write("cases/b/known.cc", "'open'")
    assert repository.run(main, *TWO) == (
        1,
        """| Status | 2.10.0 | 2.16.0 |
| --- | --- | --- |
| verified | 5 | 2 |
| fixed upstream | 0 | 2 |
| does not apply | 1 | 1 |
| open | 2 | 2 |
| regressed | 0 | 1 |

| Check | 2.10.0 | 2.16.0 |
| --- | --- | --- |
| `a/mended sums` | verified | fixed upstream |
| `b/breaks sums` | verified | regressed (cpu), verified (simulated) |
| `b/known sums` | open | open |

- `b/breaks sums`, 2.16.0: `a \\| 'b' more`
""",
    )
    assert repository.run(main, "a", *TWO, "b/known")[0] == 0


def test_by_default_it_takes_the_oldest_the_pinned_and_the_newest(repository):
    repository.write("cases/a/one.cc", "'verified'")
    status, output = repository.run(main)
    assert [call["release"] for call in repository.calls] == ["2.10.0", str(releases.pinned()), "2.16.0"]
    assert status == 0 and "Every check is green" in output


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2.11..2.12", "2.11.0 2.12.0 2.12.1"),
        ("2.12.1..2.14.0", "2.12.1 2.13.0 2.14.0"),
        ("2.14..2.16", "2.14.0 2.14.1 2.16.0"),
        ("2.16, 2.12,2.10.0,2.12.1", "2.10.0 2.12.1 2.16.0"),
    ],
)
def test_a_list_names_releases_and_ranges(repository, text, expected):
    assert " ".join(map(str, releases.releases_named(text))) == expected


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--releases", "2.9..2.12"], "needs LibTorch 2.10.0 or later"),
        (["--releases", "2.14..2.12"], "runs backwards"),
        (["--releases", "2.15"], "cannot find torch==2.15.* on PyPI"),
        (["--releases", "2.12 --index-url x"], "is no release"),
        (["--releases", ""], "is no release"),
        (["a/one.more"], "has no case or family"),
        (["shared"], "has no case or family"),
        (["--project", "/no/such/folder"], "has no MODULE.bazel or WORKSPACE"),
        (["--cuda"], "no GPU here"),
    ],
)
def test_bad_input_is_refused_before_anything_is_installed(repository, monkeypatch, arguments, complaint):
    monkeypatch.setattr(options, "gpu_obstacle", lambda: "no GPU here")
    for name in ("a/one.cc", "a/one.more.cc", "shared/code.cc", "shared/BUILD"):
        repository.write(f"cases/{name}", "'verified'")
    assert repository.run(main, *arguments) == (2, "")
    assert complaint in repository.errors
    assert not repository.installs


@pytest.mark.parametrize(
    ("ending", "row"),
    [
        ("broken", "| `a/one` | - | not built |"),
        ("crash", "| `a/one` | - | crashed |"),
        ("crash at exit", "| `a/one` | - | crashed |"),
        ("timeout", "| `a/one` | - | timed out |"),
        ("silent", "| `a/one` | - | no result |"),
        ("assertion", "| `a/one sums` | verified | regressed |"),
        ("not run", "| `a/one sums` | verified | not run |"),
        ("a new status", "| `a/one sums` | verified | a new status |"),
    ],
)
def test_no_other_ending_is_a_pass_though_the_last_release_has_left_green_results(repository, ending, row):
    repository.write("cases/a/one.cc", f"{ending!r} if v >= (2, 16) else 'verified'")
    status, output = repository.run(main, *TWO)
    assert status == 1
    assert [line for line in output.splitlines() if line.startswith("| `")] == [row]


def test_a_library_that_does_not_build_is_one_row_with_the_first_error(repository):
    for name in ("one", "two"):
        repository.write(f"cases/a/{name}.cc", "'broken' if v < (2, 11) else 'verified'")
    assert repository.run(main, *TWO)[1].endswith(
        "| --- |\n| Every case | not built | - |\n\n- Every case, 2.10.0: `lib/a.h:3: error: no member named 'x'`\n"
    )


def test_results_from_another_libtorch_are_refused(repository, monkeypatch):
    repository.write("cases/a/one.cc", "'verified'")
    monkeypatch.setenv("BUILT_WITH", "2.14.1")
    assert repository.run(main, *TWO) == (2, "")
    assert "ran on LibTorch 2.14.1, and not on 2.10.0" in repository.errors


def test_it_builds_apart_from_the_user_and_installs_only_what_a_cpu_needs(repository):
    repository.write("cases/a/one.cc", "'verified'")
    repository.run(main, *TWO)
    output_base = repository.cache / "versions/bazel"
    wanted = {f"--output_base={output_base}", "--disk_cache=", "--experimental_convenience_symlinks=ignore", "--//:unity"}
    assert [wanted <= set(call["arguments"]) for call in repository.calls] == [True, True]
    assert not output_base.exists()
    assert repository.installs[0] == ["torch==2.10.0", "nvidia-cuda-cupti-cu12==12.8", "nvidia-cuda-runtime==13.0"]


def test_an_interrupted_matrix_resumes(repository, monkeypatch):
    repository.write("cases/a/one.cc", "v >= (2, 16) and __import__('os').environ.get('STOP') or 'verified'")
    repository.write("cases/a/two.cc", "'crash'")
    monkeypatch.setenv("STOP", "interrupt")
    assert repository.run(main, *TWO) == (2, "")
    assert (repository.cache / "versions/bazel").exists()
    monkeypatch.delenv("STOP")
    assert "| verified | 2 | 2 |" in repository.run(main, *TWO)[1]
    assert tried(repository) == [("2.10.0", "a/two"), ("2.16.0", "a/one", "a/two")]


def test_kept_outcomes_serve_only_the_same_files_and_compiler(repository, monkeypatch):
    def runs(*arguments):
        repository.run(main, "--releases", "2.16.0", *arguments)
        return bool(repository.calls)

    repository.write("cases/a/one.cc", "'verified'")
    assert runs()
    repository.write("log.txt", "")
    assert not runs()
    assert runs("--fresh")
    for name in ("library", "cases/a/one.csv", "lib/untracked.h"):
        repository.write(name, "changed")
        assert runs()
    monkeypatch.setenv("CC", "another")
    assert runs()


def test_a_tree_that_changes_during_the_run_gives_no_matrix(repository):
    repository.write("cases/a/one.cc", "open('library', 'a').write('x') and 'verified'")
    assert repository.run(main, *TWO) == (2, "")
    assert "the tree has changed" in repository.errors
    assert not list(repository.cache.glob("versions/results/*/*"))


def test_a_project_runs_its_own_cases_in_its_own_folder(repository):
    repository.write("cases/a/one.cc", "'verified'")
    for name, text in {"WORKSPACE": "", "library": "sound", "cases/team/own.cc": "'regressed'"}.items():
        repository.write(f"../project/{name}", text)
    project = repository.root.parent / "project"
    assert repository.run(main, "--releases", "2.16", "--project", str(project))[0] == 1
    assert [(call["folder"], call["cases"]) for call in repository.calls] == [(str(project), ["team/own"])]


def test_cuda_is_a_second_build_with_the_whole_wheel(repository, monkeypatch):
    monkeypatch.setattr(options, "gpu_obstacle", lambda: "")
    repository.write("cases/a/one.cc", "{'cuda': 'regressed'}")
    status, output = repository.run(main, "--releases", "2.16", "--cuda")
    assert status == 1 and "| `a/one sums` | verified (cpu, simulated), regressed (cuda) |" in output
    assert ["nvidia-cublas==13.1" in packages for packages in repository.installs] == [False, True]
