"""The geometry of one small chart: a quantity by step, for the reported arm and the fixed one."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from .records import Arm, CheckRecord

# The plotting area lies within the viewBox of templates/case.html.jinja.
LEFT, TOP, WIDTH, HEIGHT = 56, 20, 256, 72
TITLES = {"loss": "loss", "grad_norm": "gradient norm", "scale": "scale"}


class Paths(NamedTuple):
    """The SVG path data of one arm."""

    line: str
    skips: str


@dataclass
class Plot:
    title: str
    flat: bool
    low: str
    high: str
    steps: int
    # This is where the curves part, or 0 if they do not.
    parting_x: int
    reported: Paths
    fixed: Paths


def _values(arm: Arm, quantity: str) -> list[float | None]:
    return [value if isinstance(value := getattr(step, quantity), float) else None for step in arm.steps]


def _label(value: float, quantity: str) -> str:
    mantissa, exponent = math.frexp(value)
    if quantity == "scale" and value > 1 and mantissa == 0.5:
        return f"2^{exponent - 1}"
    return f"{value:.0f}" if 100 <= abs(value) < 1e5 else f"{value:.2g}"


def plot(record: CheckRecord, quantity: str) -> Plot | None:
    """Returns None unless an arm has two finite values."""
    finite = [[value for value in _values(arm, quantity) if value is not None] for arm in (record.reported, record.fixed)]
    if max(map(len, finite)) < 2:
        return None
    low, high = min(finite[0] + finite[1]), max(finite[0] + finite[1])
    logarithmic = low > 0 and (quantity == "scale" or high > 100 * low)
    steps = max(len(record.reported.steps), len(record.fixed.steps))

    def stretched(value: float) -> float:
        # Halving keeps the difference of any two floats finite.
        return math.log(value) if logarithmic else value / 2

    def x_of(index: int) -> int:
        return int(LEFT + WIDTH * index / (steps - 1) + 0.5)

    def y_of(value: float) -> int:
        span = stretched(high) - stretched(low)
        up = (stretched(value) - stretched(low)) / span if span else 0.5
        return int(TOP + (1 - up) * HEIGHT + 0.5)

    def draw(arm: Arm) -> Paths:
        line, skips, previous = "", "", ""
        for index, value in enumerate(_values(arm, quantity)):
            point = f"{x_of(index)} {TOP if value is None else y_of(value)}"
            if not arm.steps[index].applied:
                skips += f"M{point}m-3 -3l6 6m0 -6l-6 6"
            if value is not None and point != previous:
                # With round caps, "h0" makes a lone point visible.
                line += f"L{point}" if previous else f"M{point}h0"
            previous = "" if value is None else point
        return Paths(line, skips)

    return Plot(
        title=TITLES[quantity] + (" (log)" if logarithmic and high > low else ""),
        flat=low == high,
        low=_label(low, quantity),
        high=_label(high, quantity),
        steps=steps,
        parting_x=x_of(min(record.parts_at, steps) - 1) if record.parts_at > 0 else 0,
        reported=draw(record.reported),
        fixed=draw(record.fixed),
    )
