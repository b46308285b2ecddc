"""The faults that destroy or revive data. They follow the rules of faults.py, and one more.

Each leaves every acknowledged record an intact copy. Such a record is on two replicas at least, so a fault first waits
until all earlier damage to its partition is repaired, and then damages one replica. Two kinds go further, and touch
only records that all three have. None waits for its own repair, so the faults that follow strike during it.
"""

import contextlib
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from launcher import PATIENCE_SECONDS, Failure

from . import damage, probe, replicas
from .cluster import Node, kill, stop
from .damage import FIELDS, Span
from .deletions import KEYED_PARTITION, TRIMMED_PARTITION
from .repairs import Harm
from .stage import Stage

T = TypeVar("T")

PLAIN_WEIGHT = 4
CHECKPOINT = "spool.checkpoint"
# The labels of backups: one from the start of the run, and one from the start of the fault.
FIRST, LATEST = "first", "latest"


def busy_partitions(stage: Stage) -> list[str]:
    return [partition for topic in stage.topics for partition in topic.partitions]


def plain_partitions(stage: Stage) -> list[str]:
    """The partitions without retention or compaction, whose replicas keep every batch."""
    plain = [topic for topic in stage.topics if not topic.compacted and not topic.expires]
    return [partition for topic in plain for partition in topic.partitions]


def all_partitions(stage: Stage) -> list[str]:
    """The partitions that the loads write to, and those of the coordinators."""
    internal = (name for name in stage.cluster.ask(probe.view).partitions if name.startswith("__"))
    return busy_partitions(stage) + sorted(internal)


def take_first_backups(stage: Stage) -> None:
    for partition in all_partitions(stage):
        for node in stage.cluster.nodes:
            stage.backups.take(node, partition, FIRST)


def pick(stage: Stage, partitions: Sequence[str]) -> str:
    """Picks a partition to damage. Mostly a plain one, since retention and compaction remove damage by themselves."""
    if not stage.was_whole:
        # Waiting for an earlier repair would end the overlap.
        partitions = [each for each in partitions if each not in stage.repairs.pending()] or partitions
    plain = plain_partitions(stage)
    (partition,) = stage.dice.choices(
        partitions, [PLAIN_WEIGHT if each in plain else 1 for each in partitions]
    )
    stage.await_copies(partition)
    return partition


def leader_and_follower(stage: Stage, partition: str) -> tuple[Node, Node]:
    """The partition's leader and a follower, or any two nodes if it has no leader."""
    leader = stage.cluster.nodes[max(stage.cluster.placement(partition).leader, 1) - 1]
    return leader, stage.dice.choice(stage.cluster.others(leader))


def note(stage: Stage, node: Node, partition: str, what: str, flipped: Span | None = None) -> None:
    stage.say(f"{node}, {partition}: {what}")
    stage.repairs.add(partition, Harm(node.id, f"on {node}, {what}", flipped))


def persist(wanted: str, attempt: Callable[[], T | None]) -> T:
    """Repeats `attempt`: a young log has no closed segment yet, and a running node may replace the one that was chosen."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(FileNotFoundError):
            if found := attempt():
                return found
        time.sleep(0.1)
    raise Failure(f"after {PATIENCE_SECONDS} s, there is no {wanted}")


def take_down(stage: Stage, *nodes: Node) -> None:
    is_clean = stage.dice.random() < 0.5
    if is_clean:
        for node in nodes:
            stop(node)
    else:
        kill(*nodes)
    stage.say(f"{'stopped' if is_clean else 'killed'} {', '.join(map(str, nodes))}")


@contextlib.contextmanager
def down(stage: Stage, node: Node) -> Iterator[None]:
    take_down(stage, node)
    with contextlib.ExitStack() as stack:
        stack.callback(node.start)
        yield
        stage.linger_with_two()


def tamper(
    stage: Stage,
    partitions: Sequence[str],
    find: Callable[[Node, str], T | None],
    spoil: Callable[[Node, str, T], None],
) -> None:
    """Spoils something of a leader or a follower, which a third of the time runs meanwhile."""
    runs, leads = stage.dice.random() < 1 / 3, stage.dice.random() < 0.5

    def attempt() -> bool:
        partition = pick(stage, partitions)
        node = leader_and_follower(stage, partition)[0 if leads else 1]
        if not find(node, partition):
            return False
        with contextlib.nullcontext() if runs else down(stage, node):
            if target := find(node, partition):
                spoil(node, partition, target)
        return bool(target)

    persist("segment to damage", attempt)


def any_batch(stage: Stage, node: Node, partition: str, field: str, is_active: bool) -> Span | None:
    found = replicas.segments(node.folder(partition))
    segments = found[-1:] if is_active else found[:-1]
    # No CRC covers the other fields, so a consumer would believe them, from Kafka as from spool.
    before = None if field == "value" else stage.read_up_to(partition)
    batches = list(damage.batches(stage.dice.choice(segments), before)) if segments else []
    return stage.dice.choice(batches) if batches else None


def flip(stage: Stage, field: str, node: Node, partition: str, batch: Span) -> None:
    is_active = batch.file == replicas.segments(node.folder(partition))[-1]
    keeps_time = stage.dice.random() < 0.7 and not (is_active and node.process)
    flipped = damage.flip(batch, FIELDS[field], stage.dice, keeps_time)
    where = f"{'active' if is_active else 'closed'} segment {batch.file.name}, position {batch.position}"
    what = f"flipped a bit in the {field} of batch {batch.base_offset} ({where})"
    note(stage, node, partition, what + (", and kept the file's time" if keeps_time else ""), flipped)


def flip_field(stage: Stage, field: str) -> None:
    is_active = stage.dice.random() < 0.35
    find = partial(any_batch, stage, field=field, is_active=is_active)
    tamper(stage, all_partitions(stage), find, partial(flip, stage, field))


def flip_value(stage: Stage) -> None:
    flip_field(stage, "value")


def flip_length(stage: Stage) -> None:
    flip_field(stage, "length")


def flip_epoch(stage: Stage) -> None:
    flip_field(stage, "epoch")


def flip_offset(stage: Stage) -> None:
    flip_field(stage, "offset")


def flip_checkpoint(stage: Stage) -> None:
    """Damages the checkpoint of a busy partition, and of one whose log start DeleteRecords has moved."""
    busy = pick(stage, busy_partitions(stage))
    stage.await_copies(TRIMMED_PARTITION)
    stage.deletions.trim()
    node = stage.dice.choice(stage.cluster.nodes)
    persist(f"{CHECKPOINT} of {TRIMMED_PARTITION}", (node.folder(TRIMMED_PARTITION) / CHECKPOINT).exists)
    with down(stage, node):
        for partition in (TRIMMED_PARTITION, busy):
            if (file := node.folder(partition) / CHECKPOINT).exists():
                flipped = damage.flip(damage.whole(file), slice(None), stage.dice, keeps_time=True)
                note(stage, node, partition, f"flipped a bit in {CHECKPOINT}", flipped)
    stage.deletions.check_as_leader(node, TRIMMED_PARTITION)


def flip_apart(stage: Stage) -> None:
    """Every replica is damaged: in three segments, or in the values of three batches of one."""
    partition, nodes = pick(stage, plain_partitions(stage)), stage.cluster.nodes
    is_near = stage.dice.random() < 0.5

    def places() -> list[Span] | None:
        # What has been read is committed, and with a whole ISR every replica has it.
        before, closed = stage.read_up_to(partition), replicas.segments(nodes[0].folder(partition))[:-1]
        if len(closed) < (1 if is_near else len(nodes)):
            return None
        chosen = sorted(stage.dice.sample(closed, 1 if is_near else len(nodes)))
        batches = [list(damage.batches(segment, before)) for segment in chosen]
        if min(map(len, batches)) < len(nodes):
            return None
        return stage.dice.sample(batches[0], len(nodes)) if is_near else list(map(stage.dice.choice, batches))

    # A wrong length hides the rest of its segment. The first node's ends before the others' damage begins.
    for node, place in zip(nodes, persist(f"old segment of {partition}", places)):
        field = "value" if is_near else stage.dice.choice(list(FIELDS))
        flip(stage, field, node, partition, damage.batch_at(node.folder(partition), place.base_offset))


def wipe_node(stage: Stage, node: Node) -> None:
    kill(node)
    node.wipe()
    stage.lacks_copies = True
    stage.linger_with_two()
    node.start()


def wipe(stage: Stage) -> None:
    stage.await_all_copies()
    wipe_node(stage, stage.victim())


def start_without_disk(stage: Stage) -> None:
    """A node runs for a while on an empty disk, and then gets its own back."""
    stage.await_all_copies()
    node = stage.victim()
    own = node.data.with_name(f"{node.data.name}.detached")
    take_down(stage, node)
    node.data.rename(own)
    stage.lacks_copies = True
    node.start()
    stage.say(f"started {node} on an empty disk")
    time.sleep(stage.dice.uniform(0.5, 3))
    with down(stage, node):
        node.wipe()
        own.rename(node.data)


def remove_folder(stage: Stage) -> None:
    """Removes a partition's folder while its node runs."""
    partition = pick(stage, busy_partitions(stage))
    node = stage.dice.choice(leader_and_follower(stage, partition))
    # In one step, since the node makes files there meanwhile.
    shutil.rmtree(node.folder(partition).rename(node.data.with_name(f"{node.data.name}.removed")))
    note(stage, node, partition, "removed the folder")


def flip_and_wipe(stage: Stage) -> None:
    """An empty follower copies from a leader that does not know of its damage. The third replica has the batch."""
    stage.await_all_copies()
    partition, field = stage.dice.choice(plain_partitions(stage)), stage.dice.choice(list(FIELDS))
    leader, follower = leader_and_follower(stage, partition)

    def old_batch() -> Span | None:
        batch = any_batch(stage, leader, partition, field, is_active=False)
        return batch if batch and batch.base_offset < (stage.read_up_to(partition) or 0) else None

    flip(stage, field, leader, partition, persist(f"old segment of {partition}", old_batch))
    stage.say(f"and wipes {follower}")
    wipe_node(stage, follower)


def delete_segment(stage: Stage, which: str) -> None:
    # Without keys of their own, old segments of a compacted topic hold nothing by which to tell a repair.
    topics = [topic for topic in stage.topics if topic.unique_every or not topic.compacted]

    def delete(node: Node, partition: str, segment: Path) -> None:
        with_indexes = stage.dice.random() < 0.5
        damage.delete(segment, with_indexes)
        note(stage, node, partition, f"deleted {segment.name}" + (" and its indexes" if with_indexes else ""))

    def find(node: Node, partition: str) -> Path | None:
        return damage.segment_to_delete(node.folder(partition), which, stage.dice)

    tamper(stage, [partition for topic in topics for partition in topic.partitions], find, delete)


def delete_first_segment(stage: Stage) -> None:
    delete_segment(stage, "first")


def delete_middle_segment(stage: Stage) -> None:
    delete_segment(stage, "middle")


def delete_last_segment(stage: Stage) -> None:
    delete_segment(stage, "last")


def outdated_backup(stage: Stage, nodes: Sequence[Node], partition: str) -> str:
    """The label of backups that lack acknowledged records."""
    if stage.dice.random() < 0.5 and all(stage.backups.has(node, partition, FIRST) for node in nodes):
        return FIRST
    for node in nodes:
        stage.backups.take(node, partition, LATEST)
    stage.await_writes()
    return LATEST


def restore(stage: Stage, node: Node, partition: str, label: str) -> None:
    stage.backups.restore(node, partition, label)
    note(stage, node, partition, f"put the folder back from the {label} backup")


def restore_follower(stage: Stage) -> None:
    partition = pick(stage, all_partitions(stage))
    _, node = leader_and_follower(stage, partition)
    label = outdated_backup(stage, [node], partition)
    with down(stage, node):
        restore(stage, node, partition, label)


def restore_leader(stage: Stage) -> None:
    """All nodes are down, so the last leader returns with an older log and no successor."""
    partition, nodes = pick(stage, all_partitions(stage)), stage.cluster.nodes
    label = outdated_backup(stage, nodes, partition)
    leader, _ = leader_and_follower(stage, partition)
    # It is the last to stop, so the leadership does not move.
    take_down(stage, *stage.cluster.others(leader), leader)
    restore(stage, leader, partition, label)
    for node in stage.dice.sample(nodes, len(nodes)):
        time.sleep(stage.dice.uniform(0, 0.7))
        node.start()


def restore_compacted(stage: Stage) -> None:
    """The copy has keys and a transaction whose tombstones and marker are gone from every replica."""
    stage.await_copies(KEYED_PARTITION)
    _, node = leader_and_follower(stage, KEYED_PARTITION)
    with stage.deletions.erasing(node):
        stage.backups.take(node, KEYED_PARTITION, LATEST)
    with down(stage, node):
        restore(stage, node, KEYED_PARTITION, LATEST)
    stage.deletions.check_as_leader(node, KEYED_PARTITION)


def reassign(stage: Stage) -> None:
    """Two partitions move off a dead broker and back. Meanwhile one loses keys, with their tombstones."""
    busy, node = pick(stage, busy_partitions(stage)), stage.dice.choice(stage.cluster.nodes)
    stage.await_copies(KEYED_PARTITION)
    homes = {partition: stage.cluster.placement(partition).replicas for partition in (KEYED_PARTITION, busy)}

    def unmoved(partition: str) -> str | None:
        placement = stage.cluster.placement(partition)
        return f"{partition} has not left {node}: {placement}" if node.id in placement.replicas else None

    with stage.deletions.erasing(node):
        kill(node)
        stage.say(f"killed {node}, and moves {' and '.join(homes)} off it")
        stage.lacks_copies = True
        for partition, home in homes.items():
            others = [each for each in home if each != node.id]
            stage.cluster.ask(partial(probe.reassign, partition=partition, replicas=others))
            stage.cluster.wait(partial(unmoved, partition))
    for partition, home in homes.items():
        stage.cluster.ask(partial(probe.reassign, partition=partition, replicas=home))
    stage.say("and back, before it starts")
    node.start()
    stage.deletions.check_as_leader(node, KEYED_PARTITION)
