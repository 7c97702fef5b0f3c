"""What a witness script imports. It runs inside upstream's environment, which may be as old as Python 3.8.

    @check("each_row_weighs_the_same")
    def two_replicas(run: Run) -> bool:
        loss = ...  # upstream's own code
        run.observe("loss", loss)
        return loss != 2  # whether the symptom shows

docs/suite/witnesses.md describes the script's header and its record.
"""

from __future__ import annotations

import datetime
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

# A rank that has waited this long for another counts as hung.
HANG_SECONDS = 10


def as_data(value: Any) -> Any:
    """The elements in order, or just one if all are equal. JSON has no infinity or NaN, so those become text."""
    if hasattr(value, "detach"):
        value = (value.to_dense() if value.is_sparse else value).detach().double().flatten().tolist()
    numbers = [float(each) for each in (value if isinstance(value, (list, tuple)) else [value])]
    data = [each if math.isfinite(each) else str(each) for each in numbers]
    return data[0] if len(set(data)) == 1 else data


@dataclass
class Run:
    """One check, on one rank. `folder` is for files, is the same on all ranks, and is gone afterwards."""

    folder: Path
    rank: int = 0
    size: int = 1
    observed: dict[str, Any] = field(default_factory=dict)

    def observe(self, name: str, value: Any, absolute: float = 0, relative: float = 1e-6) -> None:
        """Records a number, a list, a tensor or a dict of them, under the name that the case's arm uses."""
        if name in self.observed:
            raise ValueError(f"'{name}' is observed twice")
        parts = value if isinstance(value, dict) else {"": value}
        values = {part: as_data(each) for part, each in parts.items()}
        self.observed[name] = {"values": values, "absolute": absolute, "relative": relative}

    def join(self) -> None:
        """Starts torch.distributed on Gloo, over loopback."""
        from torch import distributed  # type: ignore[import-not-found, unused-ignore]

        distributed.init_process_group(
            "gloo",
            init_method=f"file://{self.folder}/ranks",
            rank=self.rank,
            world_size=self.size,
            timeout=datetime.timedelta(seconds=HANG_SECONDS),
        )


if TYPE_CHECKING:  # Python 3.8 cannot evaluate this alias.
    Scenario = Callable[[Run], bool]


@dataclass(frozen=True)
class Check:
    name: str
    scenario: Scenario
    ranks: int
    error: str
    hangs: bool


CHECKS: list[Check] = []


def check(name: str, ranks: int = 1, error: str = "", hangs: bool = False) -> Callable[[Scenario], Scenario]:
    """Witnesses the case's check of this name.

    The symptom is an exception whose message holds `error`, or a rank that `hangs`, or else what the scenario returns.
    Any other exception is a failure of the script.
    """

    def register(scenario: Scenario) -> Scenario:
        CHECKS.append(Check(name, scenario, ranks, error, hangs))
        return scenario

    return register
