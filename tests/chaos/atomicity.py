"""Compares what the transformers report of their transactions with what was read. No I/O and no clock.

Input record n is at offset n div 3 of partition n mod 3. A record of the output has the number of its input, and
names its transaction as its producer.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from . import history
from .history import History, Record

PARTITIONS, KEYS = 3, 10
INPUT, OUTPUT, LATEST = "input", "output", "latest"
AT_THE_END = "the last reading"


@dataclass
class Transaction:
    group: str
    inputs: list[int]
    # The last state that its producer reported: open, committing, committed or aborted. Only `committing` leaves a doubt.
    state: str = "open"


class Stored(NamedTuple):
    """An offset that a group's coordinator gave out, and the transaction that its metadata names."""

    group: str
    partition: int
    offset: int
    transaction: str


@dataclass
class Run:
    # By name: TRANSFORMER/COUNT/PLAN. Any plan but `commit` marks records that nobody may read.
    transactions: dict[str, Transaction] = field(default_factory=dict)
    # By partition. Every reading is `read_committed`, and goes on to the end.
    outputs: dict[str, History] = field(default_factory=dict)
    stored: list[Stored] = field(default_factory=list)
    # By group and partition of the input, when no transaction is open any more.
    last_offsets: dict[tuple[str, int], int] = field(default_factory=dict)

    def sightings(self) -> Iterator[tuple[str, str, int, Record]]:
        """Every record that was read, with its reader and its partition."""
        for partition, each in self.outputs.items():
            for reader, seen in ((AT_THE_END, each.log), *each.consumed.items()):
                yield from ((reader, partition, offset, record) for offset, record in seen)

    def effective(self) -> dict[str, Transaction]:
        """The transactions whose commit was acknowledged, or of which anyone has read anything."""
        read = {record.producer for *_, record in self.sightings()}
        return {
            name: each
            for name, each in self.transactions.items()
            if each.state == "committed" or name in read
        }


def plan_of(name: str) -> str:
    return name.rpartition("/")[2]


def destinations(group: str, number: int) -> list[tuple[str, str]]:
    """The partitions and keys under which the programs write an input record."""
    offset, partition = divmod(number, PARTITIONS)
    places = (f"{OUTPUT}:{(offset + step) % PARTITIONS}" for step in (0, 1))
    return [(place, f"{group}-{offset % KEYS}") for place in (*places, f"{LATEST}:{partition}")]


def aborted(run: Run) -> Iterator[str]:
    for reader, partition, offset, record in run.sightings():
        transaction = run.transactions.get(record.producer)
        if plan_of(record.producer) != "commit" or transaction and transaction.state in ("open", "aborted"):
            yield f"aborted: {reader} has {record}, at offset {offset} of {partition}"


def unfenced(run: Run) -> Iterator[str]:
    for name, transaction in run.transactions.items():
        if plan_of(name) == "zombie" and transaction.state == "committed":
            yield f"unfenced: {name} was committed after its producer had been replaced"


def invented(run: Run) -> Iterator[str]:
    for reader, partition, offset, record in run.sightings():
        transaction = run.transactions.get(record.producer)
        if (
            not transaction
            or record.number not in transaction.inputs
            or (partition, record.key) not in destinations(transaction.group, record.number)
        ):
            yield f"invented: {reader} has {record} at offset {offset} of {partition}, where nobody wrote it"


def incomplete(run: Run) -> Iterator[str]:
    """Every reader has all of a transaction. Only a later record that took effect lets compaction remove one."""
    effective = run.effective()
    newest: dict[tuple[str, str], int] = {}
    for transaction in effective.values():
        for number in transaction.inputs:
            for place in destinations(transaction.group, number):
                newest[place] = max(number, newest.get(place, -1))
    seen = {(reader, partition, record) for reader, partition, _, record in run.sightings()}
    begun = {(reader, record.producer) for reader, _, record in seen}
    readers = sorted({AT_THE_END, *(reader for each in run.outputs.values() for reader in each.consumed)})
    for name, transaction in effective.items():
        due = [
            (partition, Record(key, name, number))
            for number in transaction.inputs
            for partition, key in destinations(transaction.group, number)
            if not run.outputs[partition].compacted or newest[partition, key] == number
        ]
        for reader in readers:
            if missing := [each for each in due if (reader, *each) not in seen]:
                kind = "partial" if (reader, name) in begun else "lost"
                partition, record = missing[0]
                yield f"{kind}: {reader} lacks {record} in {partition}, and {len(missing) - 1} more"


def doubled(run: Run) -> Iterator[str]:
    first: dict[tuple[str, int], str] = {}
    for name, transaction in run.effective().items():
        for number in transaction.inputs:
            if (other := first.setdefault((transaction.group, number), name)) != name:
                yield f"doubled: input {number} took effect in {other} and in {name}"


def reordered(run: Run) -> Iterator[str]:
    """A key belongs to one group, so its records from one partition of the input are in that one's order."""
    for partition, each in run.outputs.items():
        last: dict[tuple[str, int], Record] = {}
        for offset, record in each.log:
            source = record.key, record.number % PARTITIONS
            if source in last and last[source].number > record.number:
                yield f"reordered: {record} is at offset {offset} of {partition}, after {last[source]}"
            last[source] = record


def apart(run: Run) -> Iterator[str]:
    """A group's offsets are past exactly the input that has output."""
    effective = run.effective()
    for group, partition, offset, name in run.stored:
        inputs = effective[name].inputs if name in effective else []
        ends = [number // PARTITIONS + 1 for number in inputs if number % PARTITIONS == partition]
        if offset != max(ends, default=None):
            yield f"apart: {group} had offset {offset} of {INPUT}:{partition} from {name}, with no such output"
    done = {(each.group, number) for each in effective.values() for number in each.inputs}
    passed = {
        (group, offset * PARTITIONS + partition)
        for (group, partition), end in run.last_offsets.items()
        for offset in range(end)
    }
    for group, number in sorted(passed - done):
        yield f"apart: {group} has committed past input {number}, which has no output"
    for group, number in sorted(done - passed):
        yield f"apart: input {number} has output, but {group} has not committed past it"


def misplaced(run: Run) -> Iterator[str]:
    for partition, each in run.outputs.items():
        for check in (history.changed, history.duplicated, history.rewound):
            yield from (f"{problem}, in {partition}" for problem in check(each))


CHECKS = (aborted, unfenced, invented, incomplete, doubled, reordered, apart, misplaced)


def problems(run: Run) -> Iterator[str]:
    return chain.from_iterable(check(run) for check in CHECKS)


def hanging(ends: Mapping[str, int], stable: Mapping[str, int]) -> Iterator[str]:
    """Each partition's last stable offset has to reach what was once its end."""
    for partition, end in ends.items():
        if stable[partition] < end:
            yield f"hanging: the last stable offset of {partition} is {stable[partition]}, short of {end}"
