"""Runs tools/bisect with the fakes of conftest.py, and with the real git."""

import pytest

from .bisection import main

CASE = "'regressed' if 'bug' in library else 'verified'"


def among_releases(repository, case):
    repository.write("cases/a/one.cc", case)
    return repository.run(main, "a/one", "--releases", "2.10..2.16")


def history(repository, *states):
    commits = []
    for number, state in enumerate(states):
        repository.write("library", state)
        commits.append(repository.commit(f"Step {number}"))
    return commits


@pytest.mark.parametrize("first", [(2, 11, 0), (2, 12, 1), (2, 14, 0), (2, 16, 0)])
def test_it_finds_the_first_release_in_few_builds(repository, first):
    status, output = among_releases(repository, f"'regressed' if v >= {first} else 'verified'")
    assert status == 0 and output.endswith("a/one first fails at LibTorch {}.{}.{}\n".format(*first))
    assert len(repository.calls) <= 5


def test_a_crash_is_a_failure_and_a_release_that_does_not_build_is_skipped(repository):
    status, output = among_releases(repository, "'broken' if v == (2, 13, 0) else 'crash' if v >= (2, 12) else 'verified'")
    assert status == 0 and output.endswith("first fails at LibTorch 2.12.0\n")
    assert "LibTorch 2.13.0: is skipped (not built: lib/a.h:3: error: no member named 'x')" in output


def test_a_skip_beside_the_first_release_leaves_both(repository):
    assert among_releases(repository, "'broken' if v == (2, 13, 0) else 'crash' if v >= (2, 14) else 'verified'")[0] == 1
    assert repository.errors.endswith("any of these:\n  LibTorch 2.13.0\n  LibTorch 2.14.0\n")


@pytest.mark.parametrize(
    ("case", "complaint"),
    [
        ("'verified'", "has to fail at the bad end, and it passes at LibTorch 2.16.0"),
        ("'regressed'", "has to pass at the good end, and it fails at LibTorch 2.10.0"),
        ("'broken'", "has to fail at the bad end, and it cannot be tried"),
    ],
)
def test_both_ends_are_tried_first(repository, case, complaint):
    assert among_releases(repository, case)[0] == 1
    assert complaint in repository.errors
    assert not (repository.cache / "versions/bazel").exists()


def test_it_finds_the_first_commit_and_leaves_the_checkout_alone(repository):
    def checkout():
        return {file: file.read_bytes() for file in repository.root.rglob("*") if file.is_file()}

    repository.write("cases/a/one.cc", CASE)
    commits = history(repository, "sound", "sound", "sound", "broken", "broken", "sound", "bug", "bug")
    repository.write("library", "an edit")
    before = checkout()
    status, output = repository.run(main, "a/one", "--commits", commits[0], "--libtorch", "2.12")
    assert status == 0 and output.endswith(f"a/one first fails at {commits[6]} Step 6\n")
    assert "is skipped (not built" in output
    assert {call["release"] for call in repository.calls} == {"2.12.1"}
    assert checkout() == before


def test_commits_that_do_not_build_beside_the_first_are_all_named(repository):
    repository.write("cases/a/one.cc", CASE)
    commits = history(repository, "sound", "sound", "broken", "broken", "bug", "bug")
    assert repository.run(main, "a/one", "--commits", f"{commits[0]}..{commits[5]}")[0] == 1
    assert repository.errors.endswith("any of these:\n" + "".join(f"  {commits[n]} Step {n}\n" for n in (2, 3, 4)))


def test_two_neighbours_need_only_their_own_builds(repository):
    repository.write("cases/a/one.cc", CASE)
    commits = history(repository, "sound", "bug", "bug")
    assert repository.run(main, "a/one", "--commits", "HEAD~2..HEAD~")[1].endswith(f"fails at {commits[1]} Step 1\n")
    assert len(repository.calls) == 2


def test_a_bug_on_a_merged_branch_is_found(repository):
    repository.write("cases/a/one.cc", CASE)
    fork = repository.commit("Fork")
    side = history(repository, "sound", "bug", "bug")
    repository.git("checkout", "--quiet", "--detach", fork)
    good = repository.commit("Good")
    repository.git("merge", "--quiet", "--no-edit", side[-1])
    assert repository.run(main, "a/one", "--commits", good)[1].endswith(f"first fails at {side[1]} Step 1\n")


def test_a_commit_that_is_older_than_the_case_gets_the_working_trees(repository):
    repository.write("BUILD", "")
    commits = history(repository, "sound", "sound", "bug", "bug")
    repository.write("cases/a/one.cc", "open('cases/a/one.json') and open('cases/a/family.h') and " + f"({CASE})")
    repository.write("cases/a/one.json", "")
    repository.write("cases/a/family.h", "")
    assert repository.run(main, "a/one", "--commits", commits[0])[1].endswith(f"first fails at {commits[2]} Step 2\n")
    assert "with the case of the working tree" in repository.errors
    assert not any("--//:unity" in call["arguments"] for call in repository.calls)


def test_a_case_that_has_become_stricter_is_told_from_the_bug(repository):
    repository.write("cases/a/one.cc", "'verified'")
    commits = history(repository, "sound", "bug", "bug")
    repository.write("cases/a/one.cc", CASE)
    repository.commit("Stricter")
    assert "Stricter\nThat commit changes the case itself" in repository.run(main, "a/one", "--commits", commits[0])[1]
    assert repository.run(main, "a/one", "--commits", commits[0], "--current-case")[1].endswith(f"{commits[1]} Step 1\n")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["a", "--commits", "HEAD~"], "a is a family"),
        (["a/one", "--commits", "nowhere"], "has no commit 'nowhere'"),
        (["a/one", "--commits", "HEAD..HEAD~"], "has to be an ancestor"),
        (["a/one", "--commits", "HEAD"], "has to be an ancestor"),
        (["a/one", "--releases", "2.12"], "two releases or more"),
        (["a/one", "--releases", "2.10..2.16", "--current-case"], "go with --commits"),
    ],
)
def test_bad_input_is_refused_before_any_build(repository, arguments, complaint):
    repository.write("cases/a/one.cc", CASE)
    history(repository, "sound", "bug")
    assert repository.run(main, *arguments) == (2, "")
    assert complaint in repository.errors and not repository.calls
