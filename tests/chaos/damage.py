"""Finds and damages the parts of a partition's folder. It knows nothing of the cluster."""

import os
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from . import replicas
from .replicas import EPOCH_AT, LENGTH_AT, MAGIC_AT, RECORDS_AT

# The bytes of a batch. Its CRC covers only the first of these.
FIELDS = {
    "value": slice(RECORDS_AT, None),
    "length": slice(LENGTH_AT, EPOCH_AT),
    "epoch": slice(EPOCH_AT, MAGIC_AT),
    "offset": slice(0, LENGTH_AT),
}


@dataclass(frozen=True)
class Span:
    """Bytes of a file, as they were read."""

    file: Path
    position: int
    data: bytes

    @property
    def base_offset(self) -> int:
        """The base offset, if the span is a batch."""
        return int.from_bytes(self.data[:LENGTH_AT], "big")

    def is_in(self, folder: Path) -> bool:
        """Whether any file of the same kind has these bytes, since a repair or a compaction may move it."""
        return any(self.data in file.read_bytes() for file in folder.glob(f"*{self.file.suffix}"))


def whole(file: Path) -> Span:
    return Span(file, 0, file.read_bytes())


def batches(segment: Path, before: int | None = None) -> Iterator[Span]:
    """The segment's batches that have records, all of them before that offset."""
    position = 0
    for base, batch in replicas.batches(segment.read_bytes()):
        if len(batch) > RECORDS_AT and (before is None or replicas.next_offset(base, batch) <= before):
            yield Span(segment, position, batch)
        position += len(batch)


def batch_at(folder: Path, base_offset: int) -> Span:
    segment = [each for each in replicas.segments(folder) if int(each.stem) <= base_offset][-1]
    return next(batch for batch in batches(segment) if batch.base_offset == base_offset)


def flip(span: Span, part: slice, dice: random.Random, keeps_time: bool) -> Span:
    """Flips one bit of that part, and returns what the span has become.

    Rot leaves the modification time, which a start goes by, and a stray write does not.
    """
    at, damaged = dice.choice(range(len(span.data))[part]), bytearray(span.data)
    damaged[at] ^= 1 << dice.randrange(8)
    with span.file.open("r+b", buffering=0) as file:
        before = os.fstat(file.fileno())
        if os.pread(file.fileno(), len(span.data), span.position) != span.data:
            raise FileNotFoundError(f"{span.file} has been replaced")
        os.pwrite(file.fileno(), damaged[at : at + 1], span.position + at)
        if keeps_time:
            os.utime(file.fileno(), ns=(before.st_atime_ns, before.st_mtime_ns))
    return Span(span.file, span.position, bytes(damaged))


def segment_to_delete(folder: Path, which: str, dice: random.Random) -> Path | None:
    """The first, a middle or the last one, if there are three and it is not empty."""
    found = replicas.segments(folder)
    if len(found) < 3:
        return None
    segment = {"first": found[0], "middle": dice.choice(found[1:-1]), "last": found[-1]}[which]
    return segment if segment.stat().st_size else None


def delete(segment: Path, with_indexes: bool) -> None:
    segment.unlink()
    for suffix in (".index", ".timeindex") if with_indexes else ():
        segment.with_suffix(suffix).unlink(missing_ok=True)
