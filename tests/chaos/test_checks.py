"""Each check passes a right history, and catches its kind of wrong one."""

import struct
import tempfile
import unittest
from itertools import islice
from pathlib import Path

from launcher import Failure

from . import replicas
from .history import History, Record, Sighting, forgotten, problems
from .plan import FAULTS, plan


def seen(*numbers: int | None) -> list[Sighting]:
    """One producer's records at the offsets from 0, under two keys. None is a gap."""
    return [Sighting(at, Record(f"k{n % 2}", "p", n)) for at, n in enumerate(numbers) if n is not None]


class Histories(unittest.TestCase):
    def expect(self, history: History, *kinds: str) -> None:
        self.assertEqual({problem.partition(":")[0] for problem in problems(history)}, set(kinds))

    def test_a_right_history_passes_though_a_group_reads_records_twice(self) -> None:
        log = seen(0, 1, 2)
        self.expect(
            History(acknowledged=log, log=log, consumed={"g": log[:2] + log}, commits={"g": [1, 1, 3]})
        )

    def test_a_lost_tail_is_caught(self) -> None:
        self.expect(History(acknowledged=seen(0, 1, 2), log=seen(0, 1)), "lost")

    def test_a_lost_head_is_caught(self) -> None:
        self.expect(History(acknowledged=seen(0, 1), log=seen(None, 1), log_start=1), "lost")

    def test_a_lost_record_whose_offset_was_used_again_is_caught(self) -> None:
        self.expect(History(acknowledged=seen(0, 1) + seen(None, 2), log=seen(0, 2)), "lost", "changed")

    def test_a_duplicate_is_caught(self) -> None:
        self.expect(History(acknowledged=seen(0, None, 1), log=seen(0, 1, 1)), "duplicated")

    def test_a_duplicate_that_compaction_hid_is_caught(self) -> None:
        log = seen(0, None, 1)
        self.expect(
            History(compacted=True, acknowledged=log, log=log, consumed={"g": seen(0, 1)}), "duplicated"
        )

    def test_reordering_is_caught(self) -> None:
        self.expect(History(acknowledged=seen(0, 2, 1), log=seen(0, 2, 1)), "reordered")

    def test_producers_have_no_order_between_them(self) -> None:
        log = [Sighting(0, Record("k", "p", 5)), Sighting(1, Record("k", "q", 0))]
        self.expect(History(acknowledged=log, log=log))

    def test_a_false_offset_is_caught(self) -> None:
        self.expect(History(acknowledged=seen(0) + seen(1), log=seen(0, 1)), "changed", "duplicated")

    def test_a_record_that_was_read_and_then_replaced_is_caught(self) -> None:
        log = seen(0, 2)
        self.expect(History(acknowledged=log, log=log, consumed={"g": seen(0, 1)}), "changed", "lost")

    def test_a_record_that_nobody_wrote_is_caught(self) -> None:
        self.expect(History(acknowledged=seen(0), log=seen(0, 1)), "invented")

    def test_compaction_excuses_all_but_the_last_of_a_key(self) -> None:
        written = seen(0, 1, 2, 3)
        self.expect(History(compacted=True, acknowledged=written, log=written[2:]))
        self.expect(History(compacted=True, acknowledged=written, log=seen(0, None, None, 3)), "lost")

    def test_retention_excuses_only_what_is_before_the_start(self) -> None:
        written = seen(0, 1, 2)
        self.expect(History(expires=True, acknowledged=written, log=written[2:], log_start=2))
        self.expect(History(expires=True, acknowledged=written, log=written[2:], log_start=1), "lost")

    def test_a_record_that_was_acknowledged_without_an_offset_must_be_there(self) -> None:
        log = seen(0, 1, 2)
        written = [log[0], Sighting(-1, log[1].record), log[2]]
        self.expect(History(acknowledged=written, log=log))
        self.expect(History(acknowledged=written, log=seen(0, None, 2)), "lost")
        self.expect(History(expires=True, acknowledged=written, log=log[2:], log_start=2))

    def test_a_commit_past_an_unread_record_is_caught(self) -> None:
        log = seen(0, 1, 2)
        self.expect(
            History(acknowledged=log, log=log, consumed={"g": seen(0, None, 2)}, commits={"g": [3]}),
            "skipped",
        )

    def test_a_commit_that_goes_back_is_caught(self) -> None:
        log = seen(0, 1, 2)
        self.expect(
            History(acknowledged=log, log=log, consumed={"g": log}, commits={"g": [2, 1, 3]}), "rewound"
        )

    def test_a_commit_that_the_coordinator_lacks_is_caught(self) -> None:
        for stored, count in (({"t:0": 7}, 0), ({"t:0": 8}, 0), ({"t:0": 6}, 1), ({}, 1)):
            self.assertEqual(len(list(forgotten("g", {"t:0": [3, 7], "t:1": []}, stored))), count)


def batch(offset: int, key: bytes, value: bytes | None, attributes: int = 0) -> bytes:
    sized = replicas.NULL if value is None else bytes([2 * len(value)]) + value
    record = bytes([0, 0, 0, 2 * len(key)]) + key + sized + b"\0"
    header = bytearray(replicas.COUNT_AT)
    struct.pack_into(">h", header, replicas.ATTRIBUTES_AT, attributes)
    body = header[replicas.PREFIX.size :] + struct.pack(">iB", 1, 2 * len(record)) + record
    return replicas.PREFIX.pack(offset, len(body)) + body


A0, B1, A2 = batch(0, b"a", b"x"), batch(1, b"b", b"y"), batch(2, b"a", b"z")


class Replicas(unittest.TestCase):
    def agree(self, *nodes: list[bytes], compacted: bool = False, expires: bool = False) -> bool:
        """Each node is given as its segments."""
        with tempfile.TemporaryDirectory() as root:
            data = {node: Path(root, str(node)) for node in range(len(nodes))}
            for folder, segments in zip(data.values(), nodes):
                (folder / "t-0").mkdir(parents=True)
                for number, segment in enumerate(segments):
                    (folder / "t-0" / f"{number:020}.log").write_bytes(segment)
            return not list(replicas.problems(data, "t:0", compacted, expires))

    def test_segments_may_roll_anywhere(self) -> None:
        self.assertTrue(self.agree([A0 + B1, A2], [A0, B1 + A2], [A0 + B1 + A2, b""]))

    def test_another_byte_or_a_missing_batch_is_caught(self) -> None:
        for wrong in ([A0, batch(1, b"b", b"!")], [A0], [B1], []):
            self.assertFalse(self.agree([A0, B1], [A0, B1], wrong))

    def test_a_torn_batch_is_caught(self) -> None:
        for size in (3, len(B1) - 1):
            self.assertRaises(Failure, self.agree, [A0 + B1[:size]], [A0])

    def test_retention_may_differ_only_at_the_start(self) -> None:
        self.assertTrue(self.agree([A0, B1, A2], [A2], expires=True))
        self.assertFalse(self.agree([A0, B1, A2], [B1], expires=True))
        self.assertFalse(self.agree([A0, B1, A2], [], expires=True))

    def test_compaction_may_differ_only_in_replaced_records(self) -> None:
        self.assertTrue(self.agree([A0, B1, A2], [B1, A2], compacted=True))
        for wrong in ([A0, B1], [A0, A2], [batch(0, b"a", b"!"), B1, A2]):
            self.assertFalse(self.agree([A0, B1, A2], wrong, compacted=True))

    def test_compaction_may_drop_an_aborted_record_but_not_a_committed_one(self) -> None:
        written = batch(1, b"a", b"y", replicas.TRANSACTIONAL_BIT)
        abort, commit = (
            batch(2, struct.pack(">hh", 0, kind), b"", replicas.TRANSACTIONAL_BIT | replicas.CONTROL_BIT)
            for kind in (0, 1)
        )
        self.assertTrue(self.agree([A0, written, abort], [A0, abort], compacted=True))
        self.assertTrue(self.agree([A0, written, commit], [written, commit], compacted=True))
        for wrong in ([A0, commit], [A0, written, abort]):
            self.assertFalse(self.agree([A0, written, commit], wrong, compacted=True))
        for wrong in ([abort], [A0, written]):
            self.assertFalse(self.agree([A0, written, abort], wrong, compacted=True))


class Plans(unittest.TestCase):
    def test_a_seed_gives_one_plan_whose_first_round_has_every_kind(self) -> None:
        first, again, other = (list(islice(plan(seed, list(FAULTS)), len(FAULTS))) for seed in (1, 1, 2))
        self.assertEqual(first, again)
        self.assertNotEqual(first, other)
        self.assertEqual({step.kind for step in first}, FAULTS.keys())

    def test_a_fault_that_takes_a_vote_or_two_copies_waits_for_recovery(self) -> None:
        overlapping = {
            step.kind for step in islice(plan(1, list(FAULTS)), 1000) if step.overlap_seconds is not None
        }
        self.assertEqual(
            FAULTS.keys() - overlapping,
            {"wipe", "start-without-disk", "rolling-restart", "flip-apart", "flip-and-wipe"},
        )
