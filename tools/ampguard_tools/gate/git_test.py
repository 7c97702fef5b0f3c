"""The verdict names a clean commit only if that commit holds every source."""

import re

import pytest


def is_clean(commit):
    return bool(re.fullmatch("[0-9a-f]{40,}", commit))


def test_what_is_no_source_leaves_the_commit_clean(tree):
    tree.commit()
    tree.add("build-ci/generated.cc", "notes.txt", "cases/one/.first.cc.swp")
    tree.second_is()
    assert tree.judge() == 0
    assert is_clean(tree.verdict["commit"])
    assert "working tree" not in tree.output


@pytest.mark.parametrize("is_ignored", [False, True])
@pytest.mark.parametrize("file", ["cases/two/third.cc", "cases/two/second.safetensors"])
def test_a_file_of_a_case_that_was_never_added_blocks(tree, file, is_ignored):
    tree.commit()
    tree.write(".git/info/exclude", file if is_ignored else "")
    tree.add(file)
    tree.results(*map(tree.record, tree.described.subjects))
    assert tree.judge() == 1
    assert tree.blockers == [f"a source was never added to git: {file}"]
    assert tree.verdict["commit"].endswith(" with changes")
    assert tree.judge("--accept", file) == 0
    assert tree.verdict["commit"].endswith(" with changes")


def test_a_source_or_declared_data_that_was_never_added_blocks(tree):
    tree.commit()
    tree.add("lib/new.cc", "data/rows.bin")
    tree.second_is(files=tree.files("cases/two/*", "data/*"))
    assert tree.judge() == 1
    assert [each["reason"] for each in tree.verdict["blockers"]] == ["data/rows.bin", "lib/new.cc"]


@pytest.mark.parametrize("command", ["touch user.bazelrc", "echo // > lib/a.cc", "touch lib/b.cc && git add lib"])
def test_a_change_that_git_knows_of_or_ignores_passes_but_not_as_the_commit(tree, command):
    tree.commit()
    tree.shell(command)
    tree.add()
    tree.second_is()
    assert tree.judge() == 0
    assert tree.verdict["commit"].endswith(" with changes")
    assert "It is about a working tree that differs from its commit." in tree.output


def test_a_project_is_held_to_its_own_repository_once_that_has_a_commit(tree):
    tree.write("team/cases/ours/private.cc")
    tree.write("team/cases/BUILD")
    tree.second_is()
    tree.write("results/team/test.xml", tree.xml(tree.record("ours/private", **tree.of_the_team("ours/private"))))
    commit = "git -C team -c user.name=a -c user.email=a@example.org -c commit.gpgsign=false commit -qm a"
    for command, status in (("true", 0), ("git init -q team", 0), (f"git -C team add cases/BUILD && {commit}", 1)):
        tree.shell(command)
        assert tree.judge("--project", "team") == status
        assert not is_clean(tree.verdict["project"]["commit"])
    tree.shell(f"git -C team add . && {commit}")
    assert tree.judge("--project", "team") == 0
    assert is_clean(tree.verdict["project"]["commit"])


def test_a_tree_in_an_ignored_folder_does_not_take_the_outer_commit(tree):
    identity = "-c user.name=a -c user.email=a@example.org -c commit.gpgsign=false"
    tree.shell(f"cd .. && git init -q && echo 'the*' > .gitignore && git add -A && git {identity} commit -qm a")
    tree.second_is()
    assert tree.judge() == 0
    assert tree.verdict["commit"] == "unknown"
