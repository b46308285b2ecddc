"""A consume-transform-produce loop, one transaction at a time, and what readers of its output may see."""

import contextlib
import itertools
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping

from checks import HEARTBEAT_MS, SESSION_MS, expect, require, wait
from group import BATCH, Group

# The most that a broker allows, since a transaction stays open while all other scenarios reach their restarts.
TIMEOUT_MS = 900_000

# Each key's values, in order.
Records = dict[str, list[str]]


class Task:
    """A producer or a reader in the client's program, and all that it has said."""

    def __init__(self, group: Group, command: str, name: str, options: Mapping[str, object]) -> None:
        self.program = group.program
        self.name = f"{group.name}.{name}"
        self.lock = threading.Lock()
        self.answers: list[str] = []
        self.records: Records = defaultdict(list)
        timing = {"heartbeat": HEARTBEAT_MS, "session": SESSION_MS}
        self.program.start(command, self.name, {**group.options, **timing, **options}, self.on_event)

    def on_event(self, _name: str, event: str, words: list[str]) -> None:
        with self.lock:
            if event == "record":
                self.records[words[2]].append(words[3])
            elif event not in ("assigned", "revoked", "committed", "closing"):
                self.answers.append(" ".join([event, *words]))

    def answer(self) -> str:
        def obstacle() -> str | None:
            self.program.require_running()
            return None if self.answers else f"{self.name} has not answered"

        wait(obstacle, interval=0.03)
        with self.lock:
            return self.answers.pop(0)

    def expect_answer(self, expected: str) -> None:
        expect(f"the answer of {self.name}", self.answer(), expected)

    def step(self, word: str) -> None:
        self.program.send(f"step {self.name} {word}")

    def expect_records(self, expected: Records) -> None:
        def obstacle() -> str | None:
            self.program.require_running()
            with self.lock:
                require(not self.answers, f"{self.name} said {self.answers}")
                for key, values in self.records.items():
                    expect(f"{key}, as {self.name} reads it", values, expected.get(key, [])[: len(values)])
                count = sum(map(len, self.records.values()))
                return None if self.records == expected else f"{self.name} has only {count} records"

        wait(obstacle, interval=0.03)


class Pipeline:
    def __init__(self, group: Group) -> None:
        self.group = group
        self.output = f"{group.name}-copy"
        self.copiers = f"{group.name}.copiers"
        self.labels = itertools.count()
        # Of each transaction: its label, and the first value that it copied.
        self.written: list[tuple[int, int]] = []
        self.committed: list[tuple[int, int]] = []
        self.readers: dict[str, Task] = {}
        group.create_topic(partitions=2)
        group.admin.create_topic(self.output, partitions=3)

    @property
    def copied(self) -> int:
        return BATCH * len(self.committed)

    def start_copier(self, letter: str) -> Task:
        """All have one transactional id. A copier joins its group when it is first told to begin."""
        options = {"id": self.group.name, "group": self.copiers, "topic": self.group.name, "batch": BATCH}
        options |= {"into": self.output, "timeout": TIMEOUT_MS, "recovery": "none", "failover": "yes"}
        copier = Task(self.group, "copy", letter, options)
        copier.expect_answer("ready")
        return copier

    def begin(self, copier: Task) -> None:
        if self.group.produced[self.group.name] == self.copied:
            self.group.produce()
        label = next(self.labels)
        copier.step(str(label))
        copier.expect_answer("open")
        self.written.append((label, self.copied))
        self.check()

    def end(self, copier: Task, step: str, *outcomes: str) -> str:
        copier.step(step)
        outcome = copier.answer()
        require(outcome in outcomes, f"{copier.name} answered {step} with: {outcome}")
        if outcome == "did-commit":
            self.committed.append(self.written[-1])
        self.check()
        return outcome

    def transact(self, copier: Task, step: str) -> None:
        self.begin(copier)
        self.end(copier, step, f"did-{step}")

    def check(self) -> None:
        def obstacle() -> str | None:
            offsets = self.group.admin.committed(self.copiers)
            total = sum(max(0, offset) for offset in offsets.values())
            require(total <= self.copied, f"the group is at {offsets}, with {self.copied} records committed")
            return None if total == self.copied else f"the group is at {offsets}, short of {self.copied}"

        wait(obstacle)
        for isolation, reader in self.readers.items():
            expected = defaultdict(list)
            for label, first in self.committed if isolation == "read_committed" else self.written:
                for value in range(first, first + BATCH):
                    expected[f"key-{value % 50}"].append(f"{value}@{label}")
            reader.expect_records(expected)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Two new readers follow the output from its start."""
        for isolation in ("read_uncommitted", "read_committed"):
            name = f"{isolation}-{len(self.written)}"
            options = {"group": f"{self.group.name}.{name}", "topic": self.output, "isolation": isolation}
            self.readers[isolation] = Task(self.group, "join", name, options)
        self.check()
        yield
        for reader in self.readers.values():
            self.group.program.send(f"leave {reader.name}")
        for reader in self.readers.values():
            reader.expect_answer("done")
        self.readers.clear()


def transactions(group: Group) -> Iterator[None]:
    pipeline = Pipeline(group)
    zombie = pipeline.start_copier("a")
    with pipeline.reading():
        for step in ("commit", "abort", "commit"):
            pipeline.transact(zombie, step)
        pipeline.begin(zombie)
        successor = pipeline.start_copier("b")
        pipeline.end(zombie, "commit", "fenced")
        zombie.expect_answer("done")
        pipeline.begin(successor)

    # One transaction spans both restarts, since librdkafka may hang if it sends offsets after one.
    yield
    pipeline.check()
    yield
    with pipeline.reading():
        # franz-go sends its offsets only now, and aborts instead if it has lost touch with its group.
        if pipeline.end(successor, "commit", "did-commit", "did-abort") == "did-abort":
            pipeline.transact(successor, "commit")
    successor.step("stop")
    successor.expect_answer("done")
