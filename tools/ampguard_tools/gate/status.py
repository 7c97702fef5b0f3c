"""The back ends, and the statuses that a check or a scenario can have on one."""

from enum import IntEnum, auto

BACKENDS = ("cpu", "emulated", "simulated", "cuda")
# Every check applies on the back ends with CUDA tensors.
CUDA_BACKENDS = ("simulated", "cuda")
# HOST stands for the back end of a test that has none. Such a test is expected in every environment.
HOST = "host"


class Status(IntEnum):
    """The statuses are in order from best to worst, and a case has the status of its worst check."""

    DOES_NOT_APPLY = auto()
    NOT_OFFERED = auto()
    RIGHT = auto()
    VERIFIED = auto()
    FIXED_UPSTREAM = auto()
    ACCEPTED = auto()
    OPEN = auto()
    NOT_RUN = auto()
    MISSING = auto()
    CRASHED = auto()
    TIMED_OUT = auto()
    NOT_REPRODUCED = auto()
    REGRESSED = auto()
    WRONG = auto()
    FLAKY = auto()

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")

    @classmethod
    def named(cls, name: str) -> "Status":
        for status in cls:
            if str(status) == name:
                return status
        raise ValueError(f"unknown status '{name}'")

    @property
    def passes(self) -> bool:
        return self <= Status.ACCEPTED

    @property
    def as_expected(self) -> bool:
        """Whether the check did what its case says, which an open bug does too."""
        return self <= Status.OPEN

    @property
    def failed(self) -> bool:
        """Whether something ran and went wrong."""
        return self >= Status.CRASHED

    @property
    def proves_something(self) -> bool:
        return self in (Status.RIGHT, Status.VERIFIED, Status.FIXED_UPSTREAM)

    @property
    def is_a_failure(self) -> bool:
        """Whether something ran and went wrong, even if its case expects that."""
        return self.failed or self == Status.OPEN

    @property
    def was_tried(self) -> bool:
        return self.needed_its_backend and self not in (Status.DOES_NOT_APPLY, Status.MISSING)

    @property
    def needed_its_backend(self) -> bool:
        """A loop can say that it does not offer a scenario even where the back end is absent."""
        return self not in (Status.NOT_RUN, Status.NOT_OFFERED)


# Only a scenario has one of these statuses. They are in the order of a loop's table.
SCENARIO_STATUSES = (Status.RIGHT, Status.WRONG, Status.ACCEPTED, Status.NOT_OFFERED)
