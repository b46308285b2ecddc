"""The kinds of fault, the order that a seed gives them, and whether a run has had them all."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from . import disk_faults, faults
from .stage import Stage

OVERLAP_SHARE = 0.35
# A run of so many faults fails if it leaves something out.
FULL_RUN = 200

Fault = Callable[[Stage], None]
FAULTS: dict[str, Fault] = {
    fault.__name__.replace("_", "-"): fault
    for fault in (
        faults.kill_leader,
        faults.kill_controller,
        faults.kill_all,
        faults.kill_successor,
        faults.freeze,
        faults.isolate,
        faults.unplug,
        faults.lose_replies,
        faults.cut_link,
        faults.one_way,
        faults.cut_controller_port,
        faults.cut_replication_port,
        faults.refuse,
        faults.rolling_restart,
        disk_faults.wipe,
        disk_faults.start_without_disk,
        disk_faults.remove_folder,
        disk_faults.flip_value,
        disk_faults.flip_length,
        disk_faults.flip_epoch,
        disk_faults.flip_offset,
        disk_faults.flip_checkpoint,
        disk_faults.flip_apart,
        disk_faults.flip_and_wipe,
        disk_faults.delete_first_segment,
        disk_faults.delete_middle_segment,
        disk_faults.delete_last_segment,
        disk_faults.restore_follower,
        disk_faults.restore_leader,
        disk_faults.restore_compacted,
        disk_faults.reassign,
    )
}
# A rolling restart has to wait anyway. The others take a vote, or more than one copy of a partition.
NEED_WHOLE = ("rolling-restart", "wipe", "start-without-disk", "flip-apart", "flip-and-wipe")


@dataclass(frozen=True)
class Step:
    kind: str
    seed: int
    # How long after the end of the fault before it this one strikes. None: once the cluster has recovered.
    overlap_seconds: float | None


def plan(seed: int, kinds: Sequence[str]) -> Iterator[Step]:
    """Uses every kind once before it repeats any, so that even a short run has each of them."""
    dice = random.Random(seed)
    while True:
        for kind in dice.sample(kinds, len(kinds)):
            overlaps = dice.random() < OVERLAP_SHARE and kind not in NEED_WHOLE
            yield Step(kind, dice.getrandbits(64), dice.uniform(0, 0.5) if overlaps else None)


class Tally:
    """The faults that have struck."""

    def __init__(self, kinds: Sequence[str]) -> None:
        self.counts = Counter(dict.fromkeys(kinds, 0))
        self.overlapping = 0

    def add(self, kind: str, overlapped: bool) -> None:
        self.counts[kind] += 1
        self.overlapping += overlapped

    def omissions(self) -> Iterator[str]:
        if missing := [kind for kind, count in self.counts.items() if not count]:
            yield f"no fault was of these kinds: {', '.join(missing)}"
        if not self.overlapping and self.counts.keys() - NEED_WHOLE:
            yield "no fault struck before the recovery from another"

    def problems(self) -> Iterator[str]:
        if self.counts.total() >= FULL_RUN:
            yield from (f"incomplete: {omission}" for omission in self.omissions())

    def summary(self) -> str:
        by_kind = ", ".join(f"{count} {kind}" for kind, count in sorted(self.counts.items()) if count)
        total = f"{self.counts.total()} faults, {self.overlapping} of them without waiting for recovery: {by_kind}"
        return "\n".join([total, *self.omissions()])
