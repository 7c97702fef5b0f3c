"""Says what this verdict was given that its baseline was not: commits, files, LibTorch, the compiler and the GPU."""

from collections.abc import Iterator

from .baseline import EarlierSources, EarlierVerdict
from .git import UNKNOWN, commits_between
from .setups import FACTS, LISTS, what_differs
from .sources import Sources
from .status import BACKENDS
from .text import counted
from .verdict import Difference, Verdict


def differences(verdict: Verdict, baseline: EarlierVerdict) -> list[Difference]:
    tree, occasion = verdict.tree, verdict.occasion
    found = [*_commits("Commit", tree.ours, baseline.ours.commit, occasion.checkout.commit)]
    if tree.own:
        found += _commits("The project's commit", tree.own, baseline.project.commit, occasion.project.commit)
    found += _files(tree.ours, baseline.ours, is_ours=True)
    if tree.own:
        found += _files(tree.own, baseline.project, is_ours=False)
    found += _setups(verdict, baseline)
    if baseline.repeat != verdict.policy.repeat:
        found.append(Difference(f"Runs of each check: {baseline.repeat}, and now {verdict.policy.repeat}"))
    return found or [Difference("Nothing differs in the commit, the sources, LibTorch, the compiler, its flags or the GPU.")]


def _commits(topic: str, sources: Sources, old: str, new: str) -> Iterator[Difference]:
    if old == new:
        return
    text = f"{topic}: {_short(old)}, and now {_short(new)}"
    if lines := commits_between(sources.folder, old, new):
        yield Difference(f"{text}, with {counted(len(lines), 'commit')} between them", lines)
    else:
        yield Difference(text + (". git does not have both" if lines is None and UNKNOWN not in (old, new) else ""))


def _short(commit: str) -> str:
    name, space, rest = commit.partition(" ")
    return name[:12] + space + rest


def _topic_of(path: str) -> str:
    if path.startswith("cases/"):
        return "Files of cases"
    is_library = path.startswith(("lib/", "kernels/")) and not path.endswith("_test.cc")
    return "Library files" if is_library and not {"testing", "examples"} & set(path.split("/")) else "Other sources"


def _files(sources: Sources, earlier: EarlierSources, is_ours: bool) -> Iterator[Difference]:
    own = "The project's files"
    if earlier.files is None:
        yield Difference(f"{'Library files' if is_ours else own}: the baseline lists none, and git does not have its commit")
        return
    topics: dict[str, list[str]] = {topic: [] for topic in ("Library files", "Other sources", "Files of cases", own)}
    for path, how in sources.changed_since(earlier.files).items():
        topics[_topic_of(path) if is_ours else own].append(f"{path} ({how})")
    yield from (Difference(f"{topic} that differ: {len(lines)}", lines) for topic, lines in topics.items() if lines)


def _setups(verdict: Verdict, baseline: EarlierVerdict) -> Iterator[Difference]:
    """Compares each back end with itself, because two machines may have swapped what they run."""
    setups = [(setup.facts, backends) for setup, backends in verdict.results.setups().items()]
    unrecorded = [key for key in FACTS if not baseline.setups or any(key not in facts for facts, _ in baseline.setups)]
    for key in (key for key in FACTS if key not in unrecorded):
        changes: dict[str, list[str]] = {}
        for backend in BACKENDS:
            old, new = (sorted({facts[key] for facts, on in side if backend in on}) for side in (baseline.setups, setups))
            if old and new and old != new:
                changes.setdefault(_in_words(key, old, new), []).append(backend)
        topic = FACTS[key].capitalize() if FACTS[key].islower() else FACTS[key]
        yield from (Difference(f"{topic} on {', '.join(backends)}: {text}") for text, backends in changes.items())
    old, new = (sorted({backend for _, on in side for backend in on}) for side in (baseline.setups, setups))
    if old and old != new:
        yield Difference(f"Back ends that ran: {', '.join(old)}, and now {', '.join(new) or 'none'}")
    if unrecorded:
        yield Difference(f"The baseline did not record its {', '.join(FACTS[key] for key in unrecorded)}.")


def _in_words(key: str, old: list[str], new: list[str]) -> str:
    if key in LISTS and len(old) == len(new) == 1:
        sides = {"now with": what_differs(key, new[0], old[0]), "now without": what_differs(key, old[0], new[0])}
        if set(old[0].split()) != set(new[0].split()):
            return ", and ".join(f"{side} {words}" for side, words in sides.items() if words)
    return ", and now ".join(" or ".join(value or "none" for value in side) for side in (old, new))
