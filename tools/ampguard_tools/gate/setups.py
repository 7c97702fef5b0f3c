"""What a result was built and run with, and how two such setups differ."""

import shlex
from typing import NamedTuple

from .records import Build, Environment

# Each fact of a setup has a key in verdict.json, and a name for people.
FACTS = {
    "libtorch": "LibTorch",
    "compiler": "compiler",
    "flags": "flags",
    "build": "build",
    "cuda": "CUDA",
    "cudnn": "cuDNN",
    "driver": "driver",
    "gpus": "GPU",
}
# These facts are lists of words, of which a report names only those that differ.
LISTS = ("flags", "build")


class Setup(NamedTuple):
    environment: Environment
    build: Build

    @property
    def facts(self) -> dict[str, str]:
        build = shlex.join([self.build.system, *self.build.variables, *self.build.options])
        texts = self.environment.as_texts() | {"build": build}
        return {key: texts[key] for key in FACTS}

    @property
    def description(self) -> str:
        return ", ".join(f"{FACTS[key]} {value}" for key, value in self.facts.items() if value)

    def differences_from(self, other: "Setup") -> dict[str, str]:
        """Returns this setup's side of each fact that differs, which is empty where it only lacks something."""
        ours, theirs = self.facts, other.facts
        return {key: what_differs(key, ours[key], theirs[key]) for key in FACTS if ours[key] != theirs[key]}

    def contrast_with(self, passing: "Setup") -> str:
        ours, theirs = (
            ", ".join(f"{FACTS[key]} {value}" for key, value in one.differences_from(other).items() if value)
            for one, other in ((self, passing), (passing, self))
        )
        if not ours:
            return f"it passes only with {theirs}"
        return f"it fails with {ours}, and passes {f'with {theirs}' if theirs else 'without'}"


def what_differs(key: str, value: str, other: str) -> str:
    words, others = value.split(), set(other.split())
    # Flags that differ only in their order are given whole.
    return " ".join(word for word in words if word not in others) if key in LISTS and set(words) != others else value
