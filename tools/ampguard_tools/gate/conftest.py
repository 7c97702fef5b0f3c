from pathlib import Path

import pytest

from .fake_tree import FakeTree


@pytest.fixture
def tree(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> FakeTree:
    """The tree is the current folder. Its name has a space and a quote, which every command has to survive."""
    fake = FakeTree(tmp_path / "the gate's tree")
    monkeypatch.chdir(fake.root)
    return fake
