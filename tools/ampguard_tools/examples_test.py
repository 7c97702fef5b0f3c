import pytest

from .commands import CheckFailed
from .examples import examples_in, filled_in


def test_a_header_has_examples_only_in_its_opening_comment(tmp_path):
    (tmp_path / "a.h").write_text("// One:\n//   f();\n//     g();\n// Two:\n//   h();\n#pragma once\n//   not();\n")
    assert examples_in(tmp_path / "a.h") == ["f();\n  g();\n", "h();\n"]


def test_a_page_has_examples_only_in_cpp_blocks(tmp_path):
    (tmp_path / "a.md").write_text("```sh\nls\n```\n```cpp\nf();\n\ng();\n```\n")
    assert examples_in(tmp_path / "a.md") == ["f();\n\ng();\n"]


def test_takes_examples_in_order_or_by_number():
    examples = {"a.h": ["one\\n\n", "two\n"]}
    assert filled_in("{\n  EXAMPLE a.h\n  EXAMPLE a.h\n}\n", examples) == "{\none\\n\ntwo\n}\n"
    assert filled_in("EXAMPLE a.h 2\nEXAMPLE a.h 1\n", examples) == "two\none\\n\n"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("", "not run: a.h"),
        ("EXAMPLE a.h\nEXAMPLE a.h\n", "a.h has no example number 2"),
        ("EXAMPLE a.h 3\n", "a.h has no example number 3"),
        ("EXAMPLE b.h\n", "b.h has no example"),
    ],
)
def test_refuses_a_template_that_does_not_fit(template, message):
    with pytest.raises(CheckFailed, match=message):
        filled_in(template, {"a.h": ["one\n"]})
