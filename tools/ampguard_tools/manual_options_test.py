"""Holds the manual's reference of options, and its list of error messages, to the sources."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
OPTIONS_PAGE = ROOT / "docs/library/options.md"
ERRORS_PAGE = ROOT / "docs/library/errors.md"

Fields = list[tuple[str, str]]

# The page writes these defaults in words.
INITIALIZERS = {"unset": ["std::nullopt"], "none": ["nullptr"], "empty": ["{}", "NamedTensors()"], "its defaults": ["{}"]}
STRING = r'"(?:\\.|[^"\\\n])*"'


def sections(page: str, level: int) -> dict[str, str]:
    _, *parts = re.split(rf"^{'#' * level} (.*)\n", page, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def rows(text: str, first_heading: str) -> list[list[str]]:
    """Returns the cells of each row, in all tables whose first column has that heading."""
    tables = re.findall(rf"^\| {first_heading} \|.*\n\|[-|]+\n((?:\|.*\n)+)", text, flags=re.MULTILINE)
    return [[cell.strip() for cell in line.strip("|").split("|")] for table in tables for line in table.splitlines()]


def option_structs(header: str) -> dict[str, Fields]:
    """Returns each field's name and initializer, in the order of their declaration."""
    code = re.sub(r"//.*", "", header)
    structs = {}
    for name, body in re.findall(r"(?ms)^struct (\w+Options|\w+Layout|Callbacks) \{(.*?)^\};", code):
        declarations = [" ".join(each.split()).partition(" = ") for each in body.split(";") if each.strip()]
        structs[name] = [(left.split()[-1], default.replace("at::", "torch::")) for left, _, default in declarations]
    return structs


def string_literals(source: str) -> list[str]:
    """Returns the strings outside comments, with adjacent ones joined as the compiler joins them."""
    runs = re.findall(rf"//.*|'(?:\\.|[^'\\])'|((?:{STRING}\s*)+)", source)
    return ["".join(each[1:-1] for each in re.findall(STRING, run)) for run in runs if run]


def is_quoted_from(cell: str, literals: list[str]) -> bool:
    return all(any(words.strip() in literal for literal in literals) for words in cell.strip("`").split("…"))


PUBLIC_HEADERS = [path.read_text() for path in ROOT.glob("lib/*/*.h") if path.parent.name not in ("examples", "testing")]
DECLARED = {name: fields for header in PUBLIC_HEADERS for name, fields in option_structs(header).items()}
DOCUMENTED = {name: rows(text, "Option") for name, text in sections(OPTIONS_PAGE.read_text(), 2).items()}

ERRORS = sections(ERRORS_PAGE.read_text(), 2)
OUR_MESSAGES = [row[0] for row in rows(ERRORS["Messages from ampguard"], "Message") + rows(ERRORS["Symptoms"], "It says")]
PYTORCH_MESSAGES = [(row[0], row[-1]) for row in rows(ERRORS["Messages from PyTorch"], "Message")]


@pytest.fixture(scope="module")
def library_literals() -> list[str]:
    sources = [path for pattern in ("lib/**/*.cc", "lib/**/*.h", "kernels/*.h") for path in ROOT.glob(pattern)]
    shipped = [path for path in sources if not path.stem.endswith("_test") and path.parent.name != "testing"]
    return [literal for path in shipped for literal in string_literals(path.read_text())]


def test_the_page_has_a_section_for_each_struct_and_no_other():
    assert sorted(DOCUMENTED) == sorted(DECLARED)


def test_no_struct_of_options_escapes_the_parser():
    named = {name for header in PUBLIC_HEADERS for name in re.findall(r"(?m)^(?:struct|class) (\w+Options)\b", header)}
    assert "TrainerOptions" in named
    assert named <= set(DECLARED)


# Designated initializers have to follow the order of the declaration, so the page promises that order.
@pytest.mark.parametrize("struct", sorted(DECLARED))
def test_the_page_lists_the_fields_in_their_order(struct):
    assert [row[0].strip("`") for row in DOCUMENTED[struct]] == [name for name, _ in DECLARED[struct]]


@pytest.mark.parametrize("struct", sorted(DECLARED))
def test_the_page_gives_each_default(struct):
    on_page = {name.strip("`"): default for name, default, _ in DOCUMENTED[struct]}
    for name, initializer in DECLARED[struct]:
        assert initializer in INITIALIZERS.get(on_page[name], [on_page[name].strip("`")]), f"{struct}::{name}"


def test_the_page_of_errors_has_both_kinds_of_message():
    assert OUR_MESSAGES
    assert PYTORCH_MESSAGES


@pytest.mark.parametrize("message", OUR_MESSAGES)
def test_the_library_still_has_the_message(message, library_literals):
    assert is_quoted_from(message, library_literals)


@pytest.mark.parametrize(("message", "link"), PYTORCH_MESSAGES)
def test_the_linked_case_still_has_pytorchs_message(message, link):
    case = ERRORS_PAGE.parent / link.partition("](")[2].removesuffix(")")
    assert case.is_file()
    files = [case, *case.parent.glob(f"{case.stem}.*.cc"), *case.parent.glob(f"{case.stem}.h")]
    assert is_quoted_from(message, [literal for path in files for literal in string_literals(path.read_text())])


def test_a_message_counts_across_joined_strings_but_not_in_a_comment():
    literals = string_literals('// "an old text"\nTORCH_CHECK(c != \'"\', "one "\n    "text, ", name, " and more");')
    assert is_quoted_from("`one text, … and more`", literals)
    assert not is_quoted_from("`an old text`", literals)
    assert not is_quoted_from("`one text, … and less`", literals)
