"""Compares what the cases are held to: golden curves, witnesses' records and recorded failures.

Whoever records one of these anew over a bug turns the case green, so only the baseline can show it.
"""

from collections.abc import Iterator
from pathlib import PurePosixPath

from .baseline import EarlierVerdict
from .sources import Hashes
from .tree import Kind
from .verdict import Change, Verdict

CODE = (".cc", ".h")


def _recordings(files: Hashes, case: str) -> Hashes:
    """The keys are the files' names, which a move to another family keeps."""
    paths = (path for path in files if path.startswith(f"cases/{case}.") and not path.endswith(CODE))
    return {PurePosixPath(path).name: files[path] for path in paths}


def changed_recordings(verdict: Verdict, baseline: EarlierVerdict) -> Iterator[Change]:
    old_names = {new: old for old, new in baseline.moves.items()}
    for name in sorted(baseline.subjects.keys() & (verdict.cases | verdict.loops).keys()):
        earlier = baseline.project if verdict.tree.subjects[name] == Kind.OWN_CASE else baseline.ours
        now = _recordings(verdict.tree.sources_of(name).files, name)
        for file, then in sorted(_recordings(earlier.files or {}, old_names.get(name, name)).items()):
            if now.get(file) != then:
                text = f"{file} of {name} {'has changed' if file in now else 'is gone'}"
                yield Change("recorded_anew", text, "a recording differs from the baseline's", name)
        if now and not earlier.is_exact:
            yield Change("recordings_not_compared", name)
