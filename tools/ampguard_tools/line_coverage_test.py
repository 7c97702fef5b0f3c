from .line_coverage import programs_in, report_of

LCOV = """SF:/proc/self/cwd/lib/core/a.h
DA:10,0
DA:9,0
DA:3,0
SF:/proc/self/cwd/bazel-out/bin/lib/core/_virtual_includes/headers/ampguard/core/a.h
DA:3,7
SF:/proc/self/cwd/kernels/emulator/b.cc
DA:1,0
SF:/usr/include/vector
DA:1,0
"""


def test_a_line_counts_under_either_name_of_its_header():
    assert report_of(LCOV) == ["lib/core/a.h:9", "lib/core/a.h:10", "2 of 3 lines were not executed"]


def test_finds_only_compiled_tests(tmp_path):
    for name in ("family/case.runfiles/inner.runfiles", "list.runfiles", "examples/demo.runfiles", "_objs"):
        (tmp_path / name).mkdir(parents=True)
    assert programs_in(tmp_path) == [tmp_path / "family/case"]
