"""What tools/new_case writes and refuses. The tests in tools/tests compile and run what it writes."""

import pytest

from . import new_case
from .commands import ROOT, installed, run, status_of
from .loop_sources import is_loop
from .witnessing.record import Script

URL = "https://example.org/1"


@pytest.fixture
def root(tmp_path):
    (tmp_path / "ampguard/cases/shared").mkdir(parents=True)
    (tmp_path / "ampguard/cases/shared/BUILD").touch()
    return tmp_path / "ampguard"


@pytest.fixture
def call(root, capsys):
    def call(*arguments, status=0):
        try:
            actual = status_of(lambda: new_case.main(list(map(str, arguments)), root))
        except SystemExit as end:
            actual = end.code
        said = "".join(capsys.readouterr())
        assert actual == status, said
        return said

    return call


def test_writes_a_case_and_says_what_comes_next(root, call):
    said = call("family/first", f"--report={URL}")
    assert said.splitlines() == [
        "Wrote cases/family/first.cc. Fill it in, then:",
        "  tools/bazel test //cases:family/first",
        "  tools/case_list",
    ]
    source = (root / "cases/family/first.cc").read_text()
    assert source.startswith("#include") and f'.url = "{URL}"' in source and "Recipe::kStock" in source
    assert "already has a case, cases/family/first.cc" in call("family/second", "--report", URL)


@pytest.mark.parametrize(
    "file", ["first.cc", "first.py", "first.json", "first.golden.json", "first.on_ranks.cc", "first.safetensors"]
)
@pytest.mark.parametrize("case", ["family/first", "other/first"])
def test_a_name_is_taken_by_any_file_of_any_family(root, call, file, case):
    (root / "cases/family").mkdir()
    (root / "cases/family" / file).write_text("my work")
    assert f"is taken: cases/family/{file}" in call(case, "--report", URL, status=2)
    assert [each.read_text() for each in root.glob("cases/*/first*")] == ["my work"]


BAD_NAMES = ["first", "a/b/c", "../up", "Family/name", "family/9lives", "family/a b", "family/name.cc", "family/name.topic"]
BAD_NAMES += ["family/", "family/a\nb", "family/a\n", "family/é"]
REFUSALS = [
    *(([name, "--report", URL], "is not FAMILY/NAME") for name in BAD_NAMES),
    (["family/my_test", "--report", URL], "unit test"),
    (["manual/name", "--report", URL], "already means something"),
    (["shared/name", "--report", URL], "package of its own"),
    *(
        (["family/name", "--report", address], "not an http or https address")
        for address in ("example.org", "javascript:1", "https://a b", "https://a\nb", "https://é")
    ),
    (["family/name"], "needs --report"),
    (["family/name", "--report"], "expected one argument"),
    (["family/name", "--report", URL, "--report", URL], "one report"),
    (["family/name", "--report", URL, "--force"], "unrecognized arguments: --force"),
    *((["family/name", "--report", URL, "--ranks", count], "needs a number") for count in ("1", "two", "2.5", "-2", "")),
    (["family/name", "--report", URL, "--ranks"], "expected one argument"),
    (["family/name", "--project", "/nowhere"], "needs a folder"),
    (["golden/name", "--golden", "--ranks", "2"], "no witness and no ranks"),
    *(
        (["--loop", "team/name", other], "--loop goes with none of")
        for other in ("--golden", "--witness", "--ranks=2", f"--report={URL}", "--report=")
    ),
    (["family/name", "--report", URL, "--include", "net.h"], "only with --from"),
    (["--loop", "name"], "is not FAMILY/NAME"),
    (["--loop", "team/loop_test"], "unit test"),
]


@pytest.mark.parametrize(("arguments", "message"), REFUSALS)
def test_refuses_and_writes_nothing(root, call, arguments, message):
    assert message in call(*arguments, status=2)
    assert [each.name for each in root.glob("cases/**/*")] == ["shared", "BUILD"]


def test_writes_a_witness_for_ranks(root, call):
    assert "tools/witness family/second" in call("family/second", "--witness", "--ranks=3", "--report", URL)
    source, script = ((root / f"cases/family/second.{ending}").read_text() for ending in ("cc", "py"))
    assert "Recipe::kModelled);" in source and "check.ranks = 3;" in source
    assert '@check("what_should_hold", ranks=3)\ndef as_reported(run: Run) -> bool:\n    run.join()\n' in script
    compile(script, "second.py", "exec")
    assert Script.read(root / "cases/family/second.py").bad


def test_writes_into_another_project(root, call, tmp_path):
    project = tmp_path / "a team's"
    project.mkdir()
    call("bugs/ticket", "--project", project, "--report", 'ML-7 "inf" {{ 1 }} é??')
    assert r'.ticket = "ML-7 \"inf\" {{ 1 }} é\?\?"' in (project / "cases/bugs/ticket.cc").read_text(encoding="utf-8")
    assert call("bugs/unreported", f"--project={project}").endswith(
        "  ../ampguard/tools/bazel test //cases:bugs/unreported\n"
    )
    assert "--target record.golden.model" in call("golden/model", "--project", project, "--golden")
    assert "add_golden_run" in (project / "cases/golden/model.cc").read_text()
    assert not (root / "cases/bugs").exists()

    call("family/first", "--report", URL)
    assert "is taken" in call("family/first", "--project", project, status=2)
    assert "one line" in call("bugs/other", "--project", project, "--report", "a\nb", status=2)
    assert "ampguard's own cases" in call("bugs/other", "--project", project, "--witness", status=2)


def test_writes_a_loop_that_uses_nothing_of_ampguard(root, call):
    assert call("--loop", "team/our_loop").splitlines() == [
        "Wrote cases/team/our_loop.cc. Replace its plain loop with a call of yours, then:",
        "  tools/bazel test //cases:team/our_loop",
    ]
    file = root / "cases/team/our_loop.cc"
    source = file.read_text()
    assert source.startswith("#include") and is_loop(source)
    loop = source[source.index("// REPLACE THIS PART") : source.index("// KEEP THIS PART")]
    assert "backward()" in loop and "ampguard" not in loop.lower()
    run(installed("lint") / "bin/clang-format", f"--style=file:{ROOT}/.clang-format", "--dry-run", "--Werror", file)
    assert "is taken" in call("--loop", "team/our_loop", status=2)


def test_writes_a_loop_into_another_project(root, call, tmp_path):
    assert call("--loop", "team/our_loop", "--project", tmp_path).splitlines()[1:] == [
        "  ampguard/tools/bazel test //cases:team/our_loop",
        "or with CMake:",
        "  cmake --build build --target case.team.our_loop",
        "  ctest --test-dir build --output-on-failure -R '^team/our_loop/'",
    ]
    assert is_loop((tmp_path / "cases/team/our_loop.cc").read_text()) and not (root / "cases/team").exists()
