"""Each check of transactions passes a right history, and catches its kind of wrong one."""

import unittest

from .atomicity import LATEST, OUTPUT, PARTITIONS, Run, Stored, Transaction, destinations, hanging, problems
from .history import History, Record, Sighting


class Transactions(unittest.TestCase):
    def setUp(self) -> None:
        """The group g has committed the inputs 0 and 3, which are the first two of partition 0."""
        self.history = Run()
        for topic in (OUTPUT, LATEST):
            for number in range(PARTITIONS):
                self.history.outputs[f"{topic}:{number}"] = History(topic == LATEST, consumed={"r": []})
        self.commit("t/1/commit", 0, 3)

    def begin(self, name: str, state: str, *inputs: int) -> None:
        self.history.transactions[name] = Transaction("g", list(inputs), state)

    def show(self, name: str, *inputs: int) -> None:
        for number in inputs:
            for partition, key in destinations("g", number):
                each = self.history.outputs[partition]
                each.log.append(Sighting(len(each.log), Record(key, name, number)))
                each.consumed["r"].append(each.log[-1])

    def commit(self, name: str, *inputs: int, state: str = "committed") -> None:
        self.begin(name, state, *inputs)
        self.show(name, *inputs)
        self.history.last_offsets["g", 0] = max(inputs) // PARTITIONS + 1
        self.history.stored.append(Stored("g", 0, self.history.last_offsets["g", 0], name))

    def expect(self, *kinds: str) -> None:
        self.assertEqual({problem.partition(":")[0] for problem in problems(self.history)}, set(kinds))

    def test_a_right_history_passes_with_aborts_and_either_end_of_a_doubt(self) -> None:
        self.begin("t/2/abort", "aborted", 6)
        self.begin("t/3/zombie", "committing", 6)
        self.begin("t/4/commit", "committing", 6)
        self.commit("t/5/commit", 6, state="committing")
        self.expect()

    def test_a_record_that_is_marked_or_was_not_committed_is_caught(self) -> None:
        for plan, state in (("zombie", "committing"), ("commit", "aborted"), ("commit", "open")):
            self.setUp()
            self.commit(f"t/2/{plan}", 6, state=state)
            self.expect("aborted")

    def test_an_aborted_record_that_was_read_only_during_the_run_is_caught(self) -> None:
        self.begin("t/2/abort", "aborted", 6)
        self.history.outputs["output:2"].consumed["r"].append(Sighting(9, Record("g-2", "t/2/abort", 6)))
        self.expect("aborted", "partial", "lost", "apart")

    def test_a_zombie_that_commits_is_caught(self) -> None:
        self.commit("t/2/zombie", 6)
        self.expect("unfenced", "aborted")

    def test_a_record_that_nobody_wrote_is_caught(self) -> None:
        for name in ("t/1/commit", "t/2/commit"):
            self.setUp()
            self.show(name, 6)
            self.expect("invented")

    def test_a_lost_transaction_is_caught(self) -> None:
        self.begin("t/2/commit", "committed", 6)
        self.history.last_offsets["g", 0] = 3
        self.expect("lost")

    def test_a_part_of_a_transaction_is_caught_at_the_end_and_during_the_run(self) -> None:
        for during in (False, True):
            self.setUp()
            self.commit("t/2/commit", 6, state="committing")
            each = self.history.outputs["output:0"]
            (each.consumed["r"] if during else each.log).pop()
            self.expect("partial")

    def test_compaction_excuses_only_a_record_that_a_committed_one_replaced(self) -> None:
        self.history.outputs["latest:0"].log.pop(0)
        self.begin("t/2/abort", "aborted", 30)
        self.expect("partial")
        self.history.outputs["latest:0"].log.append(Sighting(1, Record("g-1", "t/1/commit", 3)))
        self.commit("t/3/commit", *range(6, 33, 3))
        self.expect()

    def test_an_input_that_took_effect_twice_is_caught(self) -> None:
        self.commit("t/2/commit", 3, 6)
        self.expect("doubled")

    def test_a_record_that_was_written_twice_is_caught(self) -> None:
        self.show("t/1/commit", 3)
        self.expect("duplicated")

    def test_a_record_that_changed_after_it_was_read_is_caught(self) -> None:
        each = self.history.outputs["output:1"]
        each.consumed["r"] = [Sighting(1 - offset, record) for offset, record in each.log]
        self.expect("changed", "duplicated")

    def test_reordering_is_caught(self) -> None:
        self.commit("t/2/commit", *range(36, 3, -3))
        self.expect("reordered")

    def test_offsets_without_output_are_caught(self) -> None:
        self.begin("t/2/commit", "committing", 6)
        self.history.last_offsets["g", 0] = 3
        self.expect("apart")

    def test_output_without_offsets_is_caught(self) -> None:
        self.history.last_offsets["g", 0] = 1
        self.expect("apart")
        self.history.last_offsets.clear()
        self.expect("apart")

    def test_an_aborted_offset_is_caught_though_a_later_commit_made_it_true(self) -> None:
        self.begin("t/2/abort", "aborted", 6)
        self.history.stored.append(Stored("g", 0, 3, "t/2/abort"))
        self.commit("t/3/commit", 6)
        self.expect("apart")

    def test_a_last_stable_offset_that_stays_behind_is_caught(self) -> None:
        for stable, count in ((6, 1), (7, 0), (8, 0)):
            self.assertEqual(len(list(hanging({"t:0": 7}, {"t:0": stable}))), count)
