"""The faults of disks do the damage that they name, and the checks notice it until it is repaired."""

import os
import random
import tempfile
import unittest
from collections.abc import Iterable
from itertools import product
from pathlib import Path

from . import damage, replicas
from .deletions import wrong_keys, wrong_range
from .history import History, Record, Sighting, problems
from .loads import Topic
from .new_topics import sightings
from .plan import FULL_RUN, Tally
from .repairs import Harm, traces
from .test_checks import batch

PLAIN, COMPACTED = Topic("t", 0), Topic("t", 0, compacted=True)
# Three segments of two batches. Only the first record is replaced by a later one.
BATCHES = [batch(offset, key.encode(), b"value") for offset, key in enumerate("abcdea")]


class Folders(unittest.TestCase):
    def setUp(self) -> None:
        root = tempfile.TemporaryDirectory()
        self.addCleanup(root.cleanup)
        self.data = {node: Path(root.name, str(node)) for node in (1, 2, 3)}
        self.folder = self.data[1] / "t-0"
        for node in self.data:
            self.write(node, BATCHES)

    def write(self, node: int, batches: list[bytes]) -> None:
        folder = self.data[node] / "t-0"
        folder.mkdir(parents=True, exist_ok=True)
        for base in (0, 2, 4):
            (folder / f"{base:020}.log").write_bytes(b"".join(batches[base : base + 2]))

    def is_repaired(self, topic: Topic, flipped: damage.Span | None = None, end: int = len(BATCHES)) -> bool:
        return not list(traces(self.data, "t:0", [topic], [Harm(1, "", flipped)], end))

    def flip(self, offset: int, field: str, seed: int, keeps_time: bool = True) -> damage.Span:
        target = damage.batch_at(self.folder, offset)
        return damage.flip(target, damage.FIELDS[field], random.Random(seed), keeps_time)

    def test_a_flip_changes_one_bit_of_its_field(self) -> None:
        fields = {"offset": range(8), "length": range(8, 12), "epoch": range(12, 16), "value": range(61, 99)}
        for field, positions in fields.items():
            for seed in range(20):
                flipped = self.flip(3, field, seed)
                self.assertEqual(flipped.file.read_bytes(), BATCHES[2] + flipped.data)
                pairs = enumerate(zip(flipped.data, BATCHES[3], strict=True))
                ((at, bits),) = [(at, ours ^ theirs) for at, (ours, theirs) in pairs if ours != theirs]
                self.assertIn(at, positions)
                self.assertEqual(bits.bit_count(), 1)
                self.write(1, BATCHES)

    def test_a_flip_keeps_the_time_only_if_asked(self) -> None:
        first = replicas.segments(self.folder)[0]
        for keeps_time in (True, False):
            os.utime(first, ns=(1, 1))
            self.flip(0, "value", 0, keeps_time)
            self.assertEqual(first.stat().st_mtime_ns == 1, keeps_time)

    def test_a_segment_that_was_replaced_meanwhile_is_not_flipped(self) -> None:
        target = damage.batch_at(self.folder, 0)
        target.file.write_bytes(BATCHES[1])
        self.assertRaises(FileNotFoundError, damage.flip, target, slice(None), random.Random(0), True)
        self.assertEqual(target.file.read_bytes(), BATCHES[1])

    def test_only_batches_before_the_limit_are_offered(self) -> None:
        segment = replicas.segments(self.folder)[1]
        for before, offsets in ((None, [2, 3]), (4, [2, 3]), (3, [2]), (2, [])):
            self.assertEqual([each.base_offset for each in damage.batches(segment, before)], offsets)

    def test_every_flip_is_noticed_until_it_is_repaired(self) -> None:
        for topic, field, seed in product((PLAIN, COMPACTED), damage.FIELDS, range(20)):
            flipped = self.flip(2, field, seed)
            self.assertFalse(self.is_repaired(topic, flipped))
            self.write(1, BATCHES)
            self.assertTrue(self.is_repaired(topic, flipped))

    def test_a_flipped_epoch_that_compaction_carried_over_is_noticed(self) -> None:
        self.flip(2, "epoch", 0)
        self.assertFalse(self.is_repaired(COMPACTED))

    def test_a_flip_in_a_record_that_the_others_compacted_away_is_noticed(self) -> None:
        for node in (2, 3):
            self.write(node, [b"", *BATCHES[1:]])
        self.assertTrue(self.is_repaired(COMPACTED))
        self.assertFalse(self.is_repaired(COMPACTED, self.flip(0, "epoch", 0)))

    def test_truncating_at_the_damage_is_no_repair(self) -> None:
        flipped = self.flip(3, "value", 0)
        self.write(1, BATCHES[:3])
        self.assertFalse(self.is_repaired(PLAIN, flipped))
        self.assertFalse(self.is_repaired(COMPACTED, flipped))

    def test_every_deleted_segment_is_noticed(self) -> None:
        for topic, (which, base) in product((PLAIN, COMPACTED), {"first": 0, "middle": 2, "last": 4}.items()):
            segment = damage.segment_to_delete(self.folder, which, random.Random(0))
            assert segment
            self.assertEqual(int(segment.stem), base)
            damage.delete(segment, with_indexes=True)
            self.assertFalse(self.is_repaired(topic))
            self.write(1, BATCHES)

    def test_running_replicas_may_differ_after_the_end(self) -> None:
        self.write(1, [*BATCHES[:5], BATCHES[5][:30]])
        self.write(2, [*BATCHES[:5], batch(5, b"z", b"uncommitted")])
        for topic in (PLAIN, COMPACTED):
            self.assertTrue(self.is_repaired(topic, end=5))
            self.assertFalse(self.is_repaired(topic, end=6))

    def test_a_tombstone_may_be_gone_only_with_its_key(self) -> None:
        self.write(1, [*BATCHES[:5], batch(5, b"a", None)])
        self.write(2, [b"", *BATCHES[1:5], batch(5, b"a", None)])
        self.write(3, [b"", *BATCHES[1:5]])
        self.assertTrue(self.is_repaired(COMPACTED))
        self.write(3, BATCHES[:5])
        self.assertFalse(self.is_repaired(COMPACTED))


def kinds(problems: Iterable[str]) -> list[str]:
    return [problem.partition(":")[0] for problem in problems]


def reading(*records: tuple[str, int], start: int = 0) -> History:
    """Each record is a key and a number, which is -1 for a tombstone."""
    log = [Sighting(offset, Record(key, "p", number)) for offset, (key, number) in enumerate(records, start)]
    return History(log=log, log_start=start)


class Readings(unittest.TestCase):
    def test_a_deleted_key_may_be_read_only_before_its_tombstone(self) -> None:
        self.assertEqual(kinds(wrong_keys({"kept"}, reading(("gone", 0), ("kept", 1), ("gone", -1)))), [])
        self.assertEqual(kinds(wrong_keys({"kept"}, reading(("gone", 0), ("kept", 1)))), ["revived"])

    def test_a_key_that_was_not_deleted_must_stay(self) -> None:
        self.assertEqual(kinds(wrong_keys({"kept"}, reading())), ["lost"])

    def test_the_log_starts_where_delete_records_left_it(self) -> None:
        record = ("k", 0)
        for start, count, found in ((2, 2, []), (1, 3, ["revived"]), (3, 1, ["lost"]), (2, 1, ["lost"])):
            self.assertEqual(kinds(wrong_range(range(2, 4), reading(*[record] * count, start=start))), found)

    def test_a_new_topic_without_its_first_batch_is_caught(self) -> None:
        written = sightings("p", batch(0, b"0", b"") + batch(1, b"1", b""))
        self.assertEqual(kinds(problems(History(acknowledged=written, log=written))), [])
        self.assertIn(
            "lost", kinds(problems(History(acknowledged=written, log=sightings("p", batch(0, b"1", b"")))))
        )


class Tallies(unittest.TestCase):
    def problems(self, asked: list[str], struck: list[str], overlapped: bool) -> int:
        tally = Tally(asked)
        for kind in struck:
            tally.add(kind, overlapped)
        return len(list(tally.problems()))

    def test_a_full_run_needs_every_kind_and_an_overlap(self) -> None:
        both = ["freeze", "flip-value"]
        self.assertEqual(self.problems(both, both * FULL_RUN, overlapped=True), 0)
        self.assertEqual(self.problems(both, both * FULL_RUN, overlapped=False), 1)
        self.assertEqual(self.problems(both, ["freeze"] * FULL_RUN, overlapped=True), 1)

    def test_a_short_run_or_one_that_cannot_overlap_is_excused(self) -> None:
        self.assertEqual(self.problems(["freeze", "wipe"], ["freeze"], overlapped=False), 0)
        self.assertEqual(self.problems(["wipe"], ["wipe"] * FULL_RUN, overlapped=False), 0)
