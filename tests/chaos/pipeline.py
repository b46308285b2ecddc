"""The transactional load: consume, transform, produce. atomicity.py judges its history."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial

from program import Program

from . import atomicity, probe
from .atomicity import INPUT, KEYS, LATEST, OUTPUT, PARTITIONS, Run, Stored, Transaction
from .cluster import Cluster
from .history import History
from .loads import REQUEST_TIMEOUT_MS, Topic, end_tasks, sighting
from .tasks import Task

# The longer faults outlast it.
TRANSACTION_TIMEOUT_MS = 5000


class Pipeline:
    """Each client has a group of two that copies the input in transactions, and a reader of all the output."""

    topics = (
        Topic(INPUT, 45, {"segment_bytes": 256 << 10}),
        Topic(OUTPUT, 0, {"segment_bytes": 64 << 10}),
        Topic(
            LATEST,
            0,
            {"segment_bytes": 32 << 10, "cleanup_policy": "compact", "min_cleanable_dirty_ratio": 0.1},
            compacted=True,
        ),
    )

    def __init__(self, cluster: Cluster, programs: Mapping[str, Program]) -> None:
        self.cluster = cluster
        self.programs = programs
        self.run = Run()
        self.groups = [f"{client}-transformers" for client in programs]
        self.sources: list[Task] = []
        self.transformers: list[Task] = []
        self.auditors: list[Task] = []
        self.fed = [0] * PARTITIONS
        self.began: dict[str, float] = {}
        # When each group's newest committed transaction began.
        self.committed = dict.fromkeys(self.groups, 0.0)
        self.errors: Counter[str] = Counter()
        # The ends of the input and of all partitions at the last recovery. By the next they must have been
        # passed, which finds what is stuck without waiting for what is merely under way.
        self.due_input = list(self.fed)
        self.due_ends: dict[str, int] = {}

    def start(self) -> None:
        auditors = [f"{client}-auditor" for client in self.programs]
        for topic in self.topics:
            partitions = self.cluster.create_topic(
                topic.name, self.cluster.nodes[:PARTITIONS], **topic.settings
            )
            for partition in partitions if topic.name != INPUT else []:
                self.run.outputs[partition] = History(
                    topic.compacted,
                    consumed={name: [] for name in auditors},
                    commits={name: [] for name in auditors},
                )
        common = {"partitions": PARTITIONS, "keys": KEYS, "timeout": REQUEST_TIMEOUT_MS}
        outputs = common | {"output": OUTPUT, "latest": LATEST}
        feed = common | {"topic": INPUT, "rate": self.topics[0].rate, "codec": "none"}
        librdkafka = self.programs["librdkafka"]
        self.sources = [
            Task(librdkafka, "produce", "feeder", feed, self.hear_feeder),
            Task(librdkafka, "abandon", "deserter", outputs | {"group": "none"}, partial(self.hear, "none")),
        ]
        for program, group, auditor in zip(self.programs.values(), self.groups, auditors):
            own = outputs | {"group": group, "topic": INPUT, "lifetime": TRANSACTION_TIMEOUT_MS}
            self.transformers += [
                Task(program, "transform", f"{group}-{member}", own, partial(self.hear, group))
                for member in (1, 2)
            ]
            own = common | {"group": auditor, "topics": f"{OUTPUT},{LATEST}", "isolation": "read_committed"}
            self.auditors.append(Task(program, "join", auditor, own, partial(self.hear_auditor, auditor)))
        self.cluster.watchers += [
            task.require_well for task in self.sources + self.transformers + self.auditors
        ]

    def hear_feeder(self, _event: str, words: list[str]) -> None:
        offset, partition = divmod(sighting(words).record.number, PARTITIONS)
        self.fed[partition] = max(self.fed[partition], offset + 1)

    def hear(self, group: str, event: str, words: list[str]) -> None:
        name = words[0]
        if event == "open":
            self.run.transactions[name] = Transaction(group, [int(word) for word in words[1:]])
            self.began[name] = time.monotonic()
        elif event == "error":
            if atomicity.plan_of(name) != "zombie":
                self.errors[words[1]] += 1
        else:
            self.run.transactions[name].state = event
            if event == "committed":
                self.committed[group] = max(self.committed[group], self.began[name])

    def hear_auditor(self, name: str, event: str, words: list[str]) -> None:
        if event == "record":
            self.run.outputs[words[0]].consumed[name].append(sighting(words))
        else:
            self.run.outputs[words[0]].commits[name].append(int(words[1]))

    def hear_reader(self, event: str, words: list[str]) -> None:
        if event == "record":
            self.run.outputs[words[0]].log.append(sighting(words))

    def unwritten(self, since: float) -> str | None:
        for group, began in self.committed.items():
            if began < since:
                return f"{group} have committed no new transaction"
        return None

    def read_up_to(self, partition: str) -> int | None:
        topic, _, number = partition.rpartition(":")
        if topic == INPUT:
            offsets = self.offsets()
            return min(offsets.get((group, int(number)), 0) for group in self.groups)
        return self.run.outputs[partition].committed() if partition in self.run.outputs else None

    def offsets(self) -> dict[tuple[str, int], int]:
        """Every answer is kept for the checks."""
        offsets = {}
        for group in self.groups:
            stored = self.cluster.ask(partial(probe.commits, group=group))
            for partition, (offset, name) in stored.items():
                number = int(partition.rpartition(":")[2])
                # confluent-kafka sends the end of its C string too.
                self.run.stored.append(Stored(group, number, offset, name.removesuffix("\0")))
                offsets[group, number] = offset
        return offsets

    def behind(self) -> str | None:
        offsets = self.offsets()
        for group in self.groups:
            for number, end in enumerate(self.due_input):
                if offsets.get((group, number), 0) < end:
                    return f"{group} have not committed offset {end} of {INPUT}:{number}"
        return None

    def ends(self, stable: bool) -> dict[str, int]:
        """Of the output and of the groups' offsets, which transactions write too."""
        ends = {}
        for partition, placement in self.cluster.ask(probe.view).partitions.items():
            if partition in self.run.outputs or partition.startswith("__consumer_offsets:"):
                leader = self.cluster.nodes[max(placement.leader, 1) - 1]
                ends[partition] = probe.end_offset(leader.host.address, partition, stable)
        return ends

    def hanging(self) -> str | None:
        return next(atomicity.hanging(self.due_ends, self.ends(stable=True)), None)

    def catch_up(self) -> None:
        self.cluster.wait(self.hanging)
        self.cluster.wait(self.behind)
        self.due_input = list(self.fed)
        self.cluster.wait(lambda: self.due_ends.update(self.ends(stable=False)))

    def unended(self) -> str | None:
        for node in self.cluster.nodes:
            for name, state in probe.transactions(node.host.address).items():
                if state not in ("Empty", "CompleteCommit", "CompleteAbort"):
                    return f"hanging: {node} has the transaction of {name} in the state {state}"
        return None

    def unaudited(self) -> str | None:
        for partition, each in self.run.outputs.items():
            for name, offsets in each.commits.items():
                if each.log and max(offsets, default=0) <= each.log[-1].offset:
                    return f"{name} has not committed past offset {each.log[-1].offset} of {partition}"
        return None

    def finish(self) -> None:
        end_tasks(self.cluster, self.sources)
        self.due_input = list(self.fed)
        self.cluster.wait(self.behind)
        end_tasks(self.cluster, self.transformers)
        self.cluster.wait(self.unended)
        self.catch_up()
        self.cluster.wait(self.hanging)
        self.run.last_offsets = self.offsets()
        for topic in (OUTPUT, LATEST):
            options = {"topic": topic, "partitions": PARTITIONS, "timeout": REQUEST_TIMEOUT_MS}
            reader = Task(self.programs["librdkafka"], "read", f"reader-{topic}", options, self.hear_reader)
            self.cluster.wait(reader.unfinished)
        self.cluster.wait(self.unaudited)
        end_tasks(self.cluster, self.auditors)

    def problems(self) -> Iterator[str]:
        return atomicity.problems(self.run)

    def summary(self) -> str:
        transactions, effective = self.run.transactions, self.run.effective()
        plans = Counter(atomicity.plan_of(name) for name in transactions)
        doubtful = [
            name
            for name, each in transactions.items()
            if each.state == "committing" and atomicity.plan_of(name) == "commit"
        ]
        errors = ", ".join(f"{count} {error}" for error, count in self.errors.most_common())
        return (
            f"{len(effective):,} transactions committed, for {sum(self.fed):,} input records; "
            f"{plans['abort']:,} aborted on purpose, {plans['zombie']:,} left to a successor and "
            f"{plans['abandon']:,} to their timeout; {plans['commit'] - len(effective):,} failed; "
            f"{len(doubtful):,} commits in doubt; errors: {errors or 'none'}"
        )
