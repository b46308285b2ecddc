"""Feeds an application while it and the brokers are killed in turn, and judges what it wrote."""

import signal
import time
from collections import Counter
from collections.abc import Callable, Sequence

from broker import Broker
from checks import require
from launcher import Failure

from .cluster import UNANSWERED, Cluster, Reader, Record, Unstable
from .programs import Application

LINES_PER_SECOND = 20
# Enough for a JVM to start and restore its state on a busy machine.
PATIENCE_SECONDS = 240
ATTEMPTS = 5


def say(text: str) -> None:
    """With the time of day in UTC, as in the nodes' logs."""
    print(time.strftime("%H:%M:%S", time.gmtime()), text, flush=True)


def work_until(turn: Callable[[], None], obstacle: Callable[[], str | None]) -> None:
    """Calls `turn` until `obstacle` returns None. A failed request in `obstacle` is retried, and one in `turn` is not."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        turn()
        try:
            reason = obstacle()
        except UNANSWERED as error:
            reason = f"a question fails: {error}"
        if reason is None:
            return
        require(time.monotonic() < deadline, f"after {PATIENCE_SECONDS} s, {reason}")
        time.sleep(0.1)


def difference(due: set[str], records: Sequence[Record]) -> str | None:
    found = Counter(record.value for record in records)
    kinds = {
        "lost": due - found.keys(),
        "repeated": {value for value, count in found.items() if count > 1},
        "invented": found.keys() - due,
    }
    wrong = [f"{len(values)} {kind}, such as '{min(values)}'" for kind, values in kinds.items() if values]
    return "; ".join(wrong) or None


class Trial:
    """It has one thread. The input flows and the output is read whenever it waits."""

    def __init__(self, cluster: Cluster, application: Application, reader: Reader) -> None:
        self.cluster = cluster
        self.application = application
        self.reader = reader
        self.began = time.monotonic()
        self.is_feeding = True
        self.lines = 0
        self.due: set[str] = set()
        self.seen: dict[str, Record] = {}
        self.down: Broker | None = None
        self.broker_kills: Counter[Broker] = Counter()
        self.left_open: list[Unstable] = []

    def turn(self) -> None:
        self.application.require_running()
        for broker in self.cluster.brokers:
            if broker is not self.down:
                broker.require_running()
        while self.is_feeding and self.lines < (time.monotonic() - self.began) * LINES_PER_SECOND:
            self.due.update(self.application.feed(self.lines))
            self.lines += 1
        for record in self.reader.poll():
            require(record.value in self.due, f"the input does not account for {record}")
            require(record.value not in self.seen, f"{record} repeats {self.seen.get(record.value)}")
            self.seen[record.value] = record

    def wait(self, obstacle: Callable[[], str | None]) -> None:
        work_until(self.turn, obstacle)

    def catch_up(self) -> None:
        """Waits until all that is due by now has been committed."""
        self.turn()
        missing = set(self.due)

        def obstacle() -> str | None:
            missing.difference_update(self.seen)
            return f"the output lacks {len(missing)} records, such as '{min(missing)}'" if missing else None

        self.wait(obstacle)

    def idle(self) -> str | None:
        if self.application.exactly_once and not self.cluster.unstable():
            return "no transaction is open in the output"
        return None

    def kill_broker(self, aim_at_coordinator: bool) -> None:
        """The application has to catch up on two brokers before the third returns."""
        victim = min(self.cluster.brokers, key=lambda broker: self.broker_kills[broker])

        def aim() -> str | None:
            nonlocal victim
            if aim_at_coordinator:
                if not (coordinator := self.cluster.coordinator()):
                    return "no broker coordinates an open transaction"
                victim = coordinator
            return self.idle()

        self.wait(aim)
        with victim.stopped(signal.SIGKILL):
            say(
                f"killed broker {victim.node}"
                + (", a transaction's coordinator" if aim_at_coordinator else "")
            )
            self.down = victim
            self.broker_kills[victim] += 1
            self.catch_up()
        self.down = None
        self.wait(self.cluster.why_degraded)

    def interrupt_application(self) -> None:
        """A commit can slip in between the check for an open transaction and the kill, and such a kill proves little."""
        for _ in range(ATTEMPTS):
            self.kill_application()
            if self.left_open[-1] or not self.application.exactly_once:
                return
        raise Failure(f"{ATTEMPTS} kills in a row left no transaction open")

    def kill_application(self) -> None:
        def note_unstable() -> None:
            self.left_open.append(self.cluster.unstable())

        self.wait(lambda: self.application.why_not_to_kill() or self.idle())
        self.application.kill()
        self.wait(note_unstable)
        say(f"killed the application, with {sum(map(len, self.left_open[-1].offsets))} offsets unstable")
        self.start_application()

    def start_application(self) -> None:
        self.application.start()
        self.wait(self.application.unready)
        self.catch_up()

    def run(self, rounds: int) -> list[str]:
        self.start_application()
        for number in range(rounds):
            self.kill_broker(aim_at_coordinator=self.application.exactly_once and number % 2 == 0)
            self.interrupt_application()
        self.is_feeding = False
        self.catch_up()
        self.wait(self.application.unfinished)
        self.wait(lambda: "a transaction hangs in the output" if self.cluster.unstable() else None)
        self.application.kill()
        return [f"{rounds} kills of a broker and {len(self.left_open)} of the application", *self.judge()]

    def judge(self) -> list[str]:
        committed = self.cluster.read("read_committed")
        wrong = difference(self.due, committed)
        require(wrong is None, f"the output is wrong: {wrong}")
        require(set(committed) == set(self.seen.values()), "a new reader finds records at other offsets")

        # A run in which no kill hit a transaction would have passed without transactions too.
        everything = self.cluster.read("read_uncommitted")
        require(difference(self.due, everything) is not None, "nothing was aborted; try more --rounds")
        resumed = sum(each.count(committed) for each in self.left_open)
        require(
            resumed > 0 or not self.application.resumes_transactions,
            "no kill fell between a checkpoint and its commit; try more --rounds",
        )
        left = sum(each.count(everything) for each in self.left_open)
        return [
            f"{self.lines} lines gave {len(committed)} committed records, each once",
            f"{len(everything) - len(committed)} more were aborted",
            f"the application's kills left {left} records unstable, and {resumed} of those ended up committed",
            *self.application.remarks(),
        ]
