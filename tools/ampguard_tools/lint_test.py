"""The project's own rules."""

from . import lint


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return list(files)


def test_refuses_two_headers_with_one_name():
    files = ["lib/io/file.h", "harness/file.h", "kernels/own.h", "tools/bench/own.h", "lib/io/a.cc", "lib/nn/a.cc"]
    assert lint.headers_with_one_name(files) == ["lib/io/file.h and harness/file.h have one name; rename all but one"]


def test_keeps_private_interfaces_in_their_files(tmp_path):
    names = ["lib/a/b.cc", "lib/a/b_test.cc", "lib/testing/b.h", "lib/core/internal/libtorch_private.cc", "harness/b.cc"]
    files = tree(tmp_path, dict.fromkeys(names, "fine();\ntensor.unsafeGetTensorImpl();\n"))
    assert [complaint.split(" ")[0] for complaint in lint.private_interfaces(tmp_path, files)] == ["lib/a/b.cc:2:"]


def test_counts_shell_by_its_first_line_or_its_ending(tmp_path):
    scripts = {"tool": "#!/usr/bin/env bash\n" * 249, "common.sh": "\n" * 250}
    files = tree(tmp_path, scripts | {"other": "#!/usr/bin/env python3\n#!/bin/sh\n"})
    assert lint.too_much_shell(tmp_path, files) == []
    files += tree(tmp_path, {"one_more": "#!/bin/sh\n"})
    assert "500 lines of shell" in lint.too_much_shell(tmp_path, files)[0]
