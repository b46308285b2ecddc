"""Compares the segments of stopped nodes. It reads Kafka's format itself, and trusts none of spool's code."""

import io
import struct
from collections.abc import Iterator, Mapping
from itertools import chain, pairwise
from pathlib import Path

from checks import require

# A batch's base offset and the length of what follows.
PREFIX = struct.Struct(">qi")
ATTRIBUTES_AT, PRODUCER_AT, COUNT_AT, RECORDS_AT = 21, 43, 57, 61
CODEC_BITS, TRANSACTIONAL_BIT, CONTROL_BIT = 0x07, 0x10, 0x20
# The key of a marker: its version and its type.
ABORT = struct.pack(">hh", 0, 0)

# The batches of a partition, each with its base offset.
Log = list[tuple[int, bytes]]


def read(folder: Path) -> Log:
    """Where the segments roll is each replica's own affair."""
    log = []
    for segment in sorted(folder.glob("*.log")):
        data, position = segment.read_bytes(), 0
        while position < len(data):
            offset, length = PREFIX.unpack_from(data[position : position + PREFIX.size].ljust(PREFIX.size))
            end = position + PREFIX.size + length
            require(position + RECORDS_AT <= end <= len(data), f"{segment} has a torn batch at {position}")
            log.append((offset, data[position:end]))
            position = end
    return log


def signed_varint(stream: io.BytesIO) -> int:
    number = shift = 0
    while (byte := stream.read(1)[0]) & 0x80:
        number, shift = number | (byte & 0x7F) << shift, shift + 7
    number |= byte << shift
    return number >> 1 ^ -(number & 1)


def records(log: Log) -> Iterator[tuple[int, bytes, bytes]]:
    """The offset, the key, and the value with the headers. Not those of an aborted transaction."""
    unended: dict[int, list[tuple[int, bytes, bytes]]] = {}
    for base, batch in log:
        (attributes,), (count,) = (
            struct.unpack_from(">h", batch, ATTRIBUTES_AT),
            struct.unpack_from(">i", batch, COUNT_AT),
        )
        require(not attributes & CODEC_BITS, f"the compacted batch at offset {base} is compressed")
        stream = io.BytesIO(batch[RECORDS_AT:])
        (producer,), found = struct.unpack_from(">q", batch, PRODUCER_AT), []
        for _ in range(count):
            record = io.BytesIO(stream.read(signed_varint(stream))[1:])
            _time, delta, key_size = (signed_varint(record) for _ in range(3))
            found.append((base + delta, record.read(max(key_size, 0)), record.read()))
        if attributes & CONTROL_BIT:
            for _, key, _ in found:
                ended = unended.pop(producer, [])
                yield from ended if key != ABORT else []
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


def different_records(logs: Mapping[int, Log]) -> Iterator[str]:
    """So does compaction. What two replicas both have must be the same, as must the last of each key."""
    held = {node: sorted(records(log)) for node, log in logs.items()}
    for (one, ours), (other, theirs) in pairwise(held.items()):
        at = {record[0]: record for record in ours}
        offsets = [record[0] for record in theirs if at.get(record[0], record) != record]
        our_last, their_last = ({key: offset for offset, key, _ in each} for each in (ours, theirs))
        offsets += [offset for _, offset in our_last.items() ^ their_last.items()]
        if offsets:
            yield f"diverged: nodes {one} and {other} have different records from offset {min(offsets)}"


def problems(data: Mapping[int, Path], partition: str, compacted: bool, expires: bool) -> Iterator[str]:
    folders = {node: folder / "-".join(partition.rsplit(":", 1)) for node, folder in data.items()}
    yield from (
        f"diverged: node {node} lacks the folder" for node, each in folders.items() if not each.is_dir()
    )
    logs = {node: read(folder) for node, folder in folders.items()}
    yield from different_records(logs) if compacted else different_bytes(logs, expires)
