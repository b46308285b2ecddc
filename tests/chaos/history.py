"""Compares what the clients saw of a partition with what it holds at the end. No I/O and no clock."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import NamedTuple


class Record(NamedTuple):
    key: str
    producer: str
    # Counts up in the order in which the producer was given its records.
    number: int

    def __str__(self) -> str:
        return f"{self.producer}'s record {self.number}"


class Sighting(NamedTuple):
    # Negative where a client knows that a record was written, but not where.
    offset: int
    record: Record


@dataclass
class History:
    """The history of one partition."""

    compacted: bool = False
    expires: bool = False
    acknowledged: list[Sighting] = field(default_factory=list)
    # These two are by group, in the order of their events.
    consumed: dict[str, list[Sighting]] = field(default_factory=dict)
    commits: dict[str, list[int]] = field(default_factory=dict)
    # A last reading of the whole partition, after the producers have finished.
    log: list[Sighting] = field(default_factory=list)
    log_start: int = 0

    def sightings(self) -> Iterator[tuple[str, Sighting]]:
        yield from (("in the log", sighting) for sighting in self.log)
        yield from (("acknowledged", sighting) for sighting in self.acknowledged)
        for group, sightings in self.consumed.items():
            yield from ((f"read by {group}", sighting) for sighting in sightings)

    def committed(self) -> int | None:
        """By the group that is furthest behind."""
        return min((offsets[-1] if offsets else 0 for offsets in self.commits.values()), default=None)

    def offsets(self) -> dict[Record, int]:
        """The first that is known of each record, whether or not the log still has it."""
        placed = [sighting for _, sighting in self.sightings() if sighting.offset >= 0]
        return {record: offset for offset, record in reversed(placed)}


def changed(history: History) -> Iterator[str]:
    """An offset names one record for ever, so acknowledged offsets are true and what was read stays."""
    first: dict[int, tuple[str, Record]] = {}
    for how, (offset, record) in history.sightings():
        first_how, first_record = first.setdefault(offset, (how, record))
        if offset >= 0 and record != first_record:
            yield f"changed: at offset {offset}, {record} was {how}, but {first_record} was {first_how}"


def duplicated(history: History) -> Iterator[str]:
    offsets = history.offsets()
    for how, (offset, record) in history.sightings():
        if offset >= 0 and offset != offsets[record]:
            yield f"duplicated: {record} is at offset {offsets[record]}, and was {how} at {offset}"


def reordered(history: History) -> Iterator[str]:
    last: dict[str, Record] = {}
    for record, offset in sorted(history.offsets().items(), key=lambda pair: (pair[1], pair[0].number)):
        before = last.get(record.producer)
        if before and before.number > record.number:
            yield f"reordered: {record} is at offset {offset}, after {before}"
        last[record.producer] = record


def lost(history: History) -> Iterator[str]:
    """Only retention, or a later record of the same key under compaction, may remove a record."""
    if history.log_start and not history.expires:
        yield f"lost: the log starts at offset {history.log_start}"
    kept = {record for _, record in history.log}
    last_of_key = {record.key: offset for offset, record in history.log}
    offsets = history.offsets()
    # A record without an offset lies before the next one of its producer that has one.
    bound: dict[str, int] = {}
    for record in sorted({record for _, (_, record) in history.sightings()}, key=lambda each: -each.number):
        if record in offsets:
            bound[record.producer] = offsets[record]
        offset = bound.get(record.producer, 1 << 63)
        expired = history.expires and offset < history.log_start + (record not in offsets)
        replaced = history.compacted and offsets.get(record, -1) < last_of_key.get(record.key, -1)
        if record not in kept and not expired and not replaced:
            yield f"lost: {record}, of offset {offsets.get(record, 'unknown')}, is not in the log"


def invented(history: History) -> Iterator[str]:
    """The producers retry for ever and finish, so each record of the log was acknowledged."""
    acknowledged = {record for _, record in history.acknowledged}
    for offset, record in history.log:
        if record not in acknowledged:
            yield f"invented: {record} is at offset {offset}, but was never acknowledged"


def skipped(history: History) -> Iterator[str]:
    for group, commits in history.commits.items():
        read = {offset for offset, _ in history.consumed.get(group, [])}
        end = max(commits, default=0)
        for offset, record in history.log:
            if offset < end and offset not in read:
                yield f"skipped: {group} committed {end}, but never read {record} at offset {offset}"


def rewound(history: History) -> Iterator[str]:
    """A member that is given an older offset than its group committed goes on to commit an older one."""
    for group, commits in history.commits.items():
        for before, after in pairwise(commits):
            if after < before:
                yield f"rewound: {group} committed {after} after {before}"


CHECKS = (lost, changed, duplicated, reordered, invented, skipped, rewound)


def problems(history: History) -> Iterator[str]:
    return chain.from_iterable(check(history) for check in CHECKS)


def forgotten(group: str, commits: Mapping[str, Sequence[int]], stored: Mapping[str, int]) -> Iterator[str]:
    """`stored` is the coordinator's answer to a question that was asked after these commits."""
    for partition, offsets in commits.items():
        if offsets and stored.get(partition, -1) < offsets[-1]:
            yield f"{partition}: forgotten: {group} committed {offsets[-1]}, but has {stored.get(partition)}"
