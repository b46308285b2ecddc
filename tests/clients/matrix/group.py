"""One scenario's group and topics: the steps that scenarios are written in."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from admin import Admin, Description
from checks import HEARTBEAT_MS, SESSION_MS, expect, require, wait
from launcher import Failure
from ledger import Ledger
from program import Program

# Each key twice, which with every client's hash reaches every partition.
BATCH = 100
STREAM_BATCH = 10


class Group:
    def __init__(self, name: str, program: Program, admin: Admin, options: Mapping[str, str]) -> None:
        self.name = name
        self.program = program
        self.admin = admin
        self.options = options
        self.protocol = options.get("protocol", "classic")
        self.members: list[str] = []
        self.partition_counts: dict[str, int] = {}
        self.produced: dict[str, int] = {}
        # The program's reader changes these two, under the lock.
        self.lock = threading.Lock()
        self.ledger = Ledger()
        self.violation: Failure | None = None

    def on_event(self, name: str, event: str, words: list[str]) -> None:
        with self.lock:
            try:
                self.ledger.apply(name, event, words)
            except Failure as failure:
                self.violation = self.violation or failure

    @contextlib.contextmanager
    def reports(self) -> Iterator[Ledger]:
        self.program.require_running()
        with self.lock:
            if self.violation:
                raise self.violation
            yield self.ledger

    def wait_for(self, obstacle: Callable[[Ledger], str | None]) -> None:
        def look() -> str | None:
            with self.reports() as ledger:
                return obstacle(ledger)

        wait(look, interval=0.03)

    def start(self, command: str, name: str, options: Mapping[str, object]) -> None:
        with self.reports() as ledger:
            ledger.running.add(name)
        self.program.start(command, name, {**self.options, **options}, self.on_event)

    def wait_until_done(self, name: str) -> None:
        self.wait_for(lambda ledger: f"{name} has not finished" if name in ledger.running else None)

    def create_topic(self, partitions: int, suffix: str = "") -> None:
        """Makes a topic that the group is expected to read."""
        topic = self.name + suffix
        self.admin.create_topic(topic, partitions)
        self.partition_counts[topic] = partitions
        self.produced[topic] = 0

    def produce(self) -> None:
        name = f"{self.name}.producer"
        for topic, first in self.produced.items():
            self.start("produce", name, {"topic": topic, "from": first, "to": first + BATCH})
            self.wait_until_done(name)
            self.produced[topic] += BATCH

    @contextlib.contextmanager
    def producing(self) -> Iterator[None]:
        stop = threading.Event()

        def keep_producing() -> None:
            while not stop.wait(0.1):
                self.produce()

        with ThreadPoolExecutor(1) as pool:
            producer = pool.submit(keep_producing)
            try:
                yield
            finally:
                stop.set()
        producer.result()

    @contextlib.contextmanager
    def streaming(self) -> Iterator[None]:
        """Keeps one producer at work through the loss of brokers, after which the rules allow for retries."""
        name = f"{self.name}.producer"
        with self.reports() as ledger:
            ledger.retrying = self.program.client
        self.start(
            "produce", name, {"topic": self.name, "from": self.produced[self.name], "batch": STREAM_BATCH}
        )
        yield
        self.program.send(f"leave {name}")
        self.wait_until_done(name)
        with self.reports() as ledger:
            self.produced[self.name] = ledger.acknowledged

    def wait_for_new_records(self) -> None:
        """Waits until each partition has had a record written, read and committed that is not yet sent."""
        with self.reports() as ledger:
            unsent = ledger.acknowledged + 2 * STREAM_BATCH

        def obstacle(ledger: Ledger) -> str | None:
            newest = {each: values[ledger.committed[each] - 1] for each, values in ledger.values.items()}
            return (
                f"the commits are at {newest}, short of {unsent}" if min(newest.values()) < unsent else None
            )

        self.wait_for(obstacle)

    def join(self, letter: str, **options: str) -> str:
        member = f"{self.name}.{letter}"
        self.members.append(member)
        subscription = {} if "pattern" in options else {"topic": self.name}
        timing = {"heartbeat": HEARTBEAT_MS, "session": SESSION_MS}
        self.start("join", member, {"group": self.name, **subscription, **timing, **options})
        return member

    def form(self, letters: str, **options: str) -> list[str]:
        """Starts the first members. The first one works alone, until every partition has a commit.

        A rebalance in the midst of a first assignment trips up two clients, with Kafka too. Java's consumer protocol
        reports that it owns nothing while it looks up the topic, which a broker takes for a revocation. librdkafka
        repeats an interrupted look-up of the earliest offset later, and goes back there.
        """
        for letter in letters:
            self.join(letter, **{key: value.replace("{letter}", letter) for key, value in options.items()})
            if len(self.members) == 1:
                self.work()
        return list(self.members)

    def leave(self, *members: str) -> None:
        for member in members:
            self.members.remove(member)
            self.program.send(f"leave {member}")
            self.wait_until_done(member)

    def settle(self) -> Description:
        """Waits until the members share the partitions evenly, and the broker's description agrees."""
        partitions = {f"{topic}:{n}" for topic, count in self.partition_counts.items() for n in range(count)}
        described: list[Description] = []

        def obstacle() -> str | None:
            with self.reports() as ledger:
                reported = {member: ledger.owned_by(member) for member in self.members}
            shares = [len(share) for share in reported.values()]
            if set().union(*reported.values()) != partitions or max(shares) - min(shares) > 1:
                return f"the members own {reported}"
            described.append(self.admin.describe(self.name))
            if described[-1].state != "Stable" or described[-1].assignment != reported:
                return f"the members own {reported}, and the broker says {described[-1]}"
            return None

        wait(obstacle)
        return described[-1]

    def catch_up(self) -> None:
        """Waits until every record is read and committed."""
        total = sum(self.produced.values())

        def obstacle(ledger: Ledger) -> str | None:
            if sum(ledger.ends().values()) - ledger.duplicates < total or ledger.committed != ledger.ends():
                return f"of {total} records, {ledger.ends()} are read and {ledger.committed} committed"
            return None

        self.wait_for(obstacle)
        with self.reports() as ledger:
            for topic, count in self.produced.items():
                require(ledger.values_of(topic) == list(range(count)), f"{topic} lost or repeated a record")
            expect("the partitions with records", len(ledger.values), sum(self.partition_counts.values()))

    def work(self) -> Description:
        """Lets the group settle, and sends records through it."""
        description = self.settle()
        self.produce()
        self.catch_up()
        return description

    def wait_for_progress(self) -> None:
        """Waits until each partition is committed beyond all that has been read so far."""
        with self.reports() as ledger:
            ends = ledger.ends()

        def obstacle(ledger: Ledger) -> str | None:
            stuck = [each for each, end in ends.items() if ledger.committed.get(each, 0) <= end]
            return f"{stuck} make no progress" if stuck else None

        self.wait_for(obstacle)

    def check_stored(self) -> None:
        """The broker must hold every record that it acknowledged, and exactly the commits that it did."""
        with self.reports() as ledger:
            committed, duplicates = dict(ledger.committed), ledger.duplicates
        expect("the broker's committed offsets", self.admin.committed(self.name), committed)
        for topic, count in self.produced.items():
            expect(f"the records in {topic}", self.admin.record_count(topic), count + duplicates)

    @contextlib.contextmanager
    def undisturbed(self, *members: str) -> Iterator[None]:
        """Requires that these members neither gain nor lose a partition."""

        def changes() -> dict[str, tuple[int, int]]:
            with self.reports() as ledger:
                return {member: (ledger.gains[member], ledger.losses[member]) for member in members}

        before = changes()
        yield
        # News of a rebalance comes with a heartbeat. A slow machine could hide one here, but not invent one.
        time.sleep(4 * HEARTBEAT_MS / 1000)
        expect("the partitions gained and lost", changes(), before)
