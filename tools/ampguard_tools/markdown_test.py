import pytest

from .commands import ROOT, tree_files
from .markdown import Block, blocks_of, broken_links


@pytest.mark.parametrize("page", [name for name in tree_files(ROOT) if name.endswith(".md")])
def test_every_relative_link_of_the_project_resolves(page):
    assert broken_links(ROOT / page) == []


def test_finds_missing_files_and_headings(tmp_path):
    (tmp_path / "other page.md").write_text("# A `fit()` call, [linked](x)\n## Twice\n## Twice\n```sh\n# comment\n```\n")
    good = ["other%20page.md#a-fit-call-linked", "other%20page.md#twice-1", "#own", ".", "https://example.org/none.md"]
    bad = ["gone.md", "other%20page.md#twice-2", "other%20page.md#comment", "#other"]
    links = " ".join(f"[`text`]({link})" for link in good + bad)
    (tmp_path / "page.md").write_text(f"# Own\n{links} `f[0](x)`\n```cpp\n[&](int) {{}}\n```\n")
    assert broken_links(tmp_path / "page.md") == bad


def test_reads_blocks_whatever_the_editor_has_saved(tmp_path):
    text = "<!-- all: a.cc -->\n```cpp\nint a;\n```\n\n```sh\nls\n```\n"
    (tmp_path / "page.md").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert blocks_of(tmp_path / "page.md") == [Block("all: a.cc", "cpp", "int a;\n"), Block("", "sh", "ls\n")]
