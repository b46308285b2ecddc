"""Compares the segments of replicas. It reads Kafka's format itself, and trusts none of spool's code."""

import io
import struct
from collections.abc import Iterator, Mapping
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

from checks import require
from launcher import Failure

# A batch's base offset and the length of what follows.
PREFIX = struct.Struct(">qi")
LENGTH_AT, EPOCH_AT, MAGIC_AT, ATTRIBUTES_AT, LAST_DELTA_AT = 8, 12, 16, 21, 23
PRODUCER_AT, COUNT_AT, RECORDS_AT = 43, 57, 61
CODEC_BITS, TRANSACTIONAL_BIT, CONTROL_BIT = 0x07, 0x10, 0x20
# The key of a marker: its version and its type.
ABORT = struct.pack(">hh", 0, 0)
# The length -1.
NULL = b"\x01"

# The batches of a partition, each with its base offset.
Log = list[tuple[int, bytes]]


class Stored(NamedTuple):
    offset: int
    key: bytes
    # The value with its length, and the headers.
    rest: bytes
    leader_epoch: int

    @property
    def is_tombstone(self) -> bool:
        return self.rest.startswith(NULL)


def folder(data: Path, partition: str) -> Path:
    return data / "-".join(partition.rsplit(":", 1))


def segments(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.log"))


def batches(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Each batch with its base offset, up to the first that is torn."""
    position = 0
    while position + RECORDS_AT <= len(data):
        offset, length = PREFIX.unpack_from(data, position)
        end = position + PREFIX.size + length
        if not position + RECORDS_AT <= end <= len(data):
            return
        yield offset, data[position:end]
        position = end


def next_offset(base: int, batch: bytes) -> int:
    return base + int.from_bytes(batch[LAST_DELTA_AT : LAST_DELTA_AT + 4], "big") + 1


def is_marker(batch: bytes) -> bool:
    """Whether it is a transaction marker that compaction has not emptied."""
    return bool(batch[ATTRIBUTES_AT + 1] & CONTROL_BIT) and len(batch) > RECORDS_AT


def read(folder: Path, end: int | None = None) -> Log:
    """Joins the segments, since replicas roll at different offsets. What follows the offset `end` may be half written."""
    log: Log = []
    for segment in segments(folder):
        data, position = segment.read_bytes(), 0
        for offset, batch in batches(data):
            if end is not None and offset >= end:
                return log
            log.append((offset, batch))
            position += len(batch)
        if end is not None and log and next_offset(*log[-1]) >= end:
            return log
        require(position == len(data), f"{segment} has a torn batch at {position}")
    return log


def signed_varint(stream: io.BytesIO) -> int:
    number = shift = 0
    while (byte := stream.read(1)[0]) & 0x80:
        number, shift = number | (byte & 0x7F) << shift, shift + 7
    number |= byte << shift
    return number >> 1 ^ -(number & 1)


def records(log: Log) -> Iterator[Stored]:
    """The records, without those of aborted transactions."""
    unended: dict[int, list[Stored]] = {}
    for base, batch in log:
        (attributes,), (count,) = (
            struct.unpack_from(">h", batch, ATTRIBUTES_AT),
            struct.unpack_from(">i", batch, COUNT_AT),
        )
        require(not attributes & CODEC_BITS, f"the compacted batch at offset {base} is compressed")
        stream = io.BytesIO(batch[RECORDS_AT:])
        (producer,), found = struct.unpack_from(">q", batch, PRODUCER_AT), []
        epoch = int.from_bytes(batch[EPOCH_AT:MAGIC_AT], "big", signed=True)
        try:
            for _ in range(count):
                record = io.BytesIO(stream.read(signed_varint(stream))[1:])
                _time, delta, key_size = (signed_varint(record) for _ in range(3))
                found.append(Stored(base + delta, record.read(max(key_size, 0)), record.read(), epoch))
        except (IndexError, OverflowError):
            raise Failure(f"the batch at offset {base} has malformed records") from None
        if attributes & CONTROL_BIT:
            for marker in found:
                ended = unended.pop(producer, [])
                yield from ended if marker.key != ABORT else []
        elif attributes & TRANSACTIONAL_BIT:
            unended.setdefault(producer, []).extend(found)
        else:
            yield from found
    yield from chain.from_iterable(unended.values())


def different_bytes(logs: Mapping[int, Log], expires: bool) -> Iterator[str]:
    """Retention runs on each replica by itself, so with it they are compared from the latest start."""
    start = max((log[0][0] for log in logs.values() if log), default=0) if expires else 0
    tails = {node: [batch for batch in log if batch[0] >= start] for node, log in logs.items()}
    for (one, ours), (other, theirs) in pairwise(tails.items()):
        if ours != theirs:
            offset = min((offset for offset, _ in set(ours) ^ set(theirs)), default=start)
            yield f"diverged: nodes {one} and {other} have different bytes from offset {offset}"


def live_keys(held: list[Stored]) -> dict[bytes, int]:
    """The last offset of each key. A tombstone counts as no record, since compaction may have removed it."""
    last = {record.key: record for record in held}
    return {key: record.offset for key, record in last.items() if not record.is_tombstone}


def different_records(logs: Mapping[int, Log]) -> Iterator[str]:
    """Compaction runs on each replica by itself. What two replicas both have must be the same, as must the last of each key."""
    held = {node: sorted(records(log)) for node, log in logs.items()}
    for (one, ours), (other, theirs) in pairwise(held.items()):
        at = {record.offset: record for record in ours}
        offsets = [record.offset for record in theirs if at.get(record.offset, record) != record]
        offsets += [offset for _, offset in live_keys(ours).items() ^ live_keys(theirs).items()]
        if offsets:
            yield f"diverged: nodes {one} and {other} have different records from offset {min(offsets)}"


def problems(
    data: Mapping[int, Path], partition: str, compacted: bool, expires: bool, end: int | None = None
) -> Iterator[str]:
    """Running nodes can be compared only up to an `end`, which must be committed."""
    folders = {node: folder(directory, partition) for node, directory in data.items()}
    yield from (
        f"diverged: node {node} lacks the folder" for node, each in folders.items() if not each.is_dir()
    )
    logs = {node: read(each, end) for node, each in folders.items()}
    yield from different_records(logs) if compacted else different_bytes(logs, expires)
