"""How a scenario fails, and how it waits."""

import time
from collections.abc import Callable

from launcher import PATIENCE_SECONDS, Failure

HEARTBEAT_MS = 200
# Longer than any wait: no session expires on a busy machine, and a departure that the broker missed is noticed.
SESSION_MS = 300_000


def require(holds: bool, complaint: str) -> None:
    if not holds:
        raise Failure(complaint)


def expect(what: str, actual: object, expected: object) -> None:
    require(actual == expected, f"{what}: expected {expected}, but found {actual}")


def wait(obstacle: Callable[[], str | None], interval: float = 0.1) -> None:
    """Waits until `obstacle` returns None. Otherwise it returns why to wait on, which a timeout reports."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (reason := obstacle()) is not None:
        require(time.monotonic() < deadline, f"after {PATIENCE_SECONDS} s, {reason}")
        time.sleep(interval)
