"""Runs three spool nodes and real clients through seeded faults, and checks that nothing was lost."""

import argparse
import contextlib
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

from checks import Failure, require
from clients import ROOT
from program import Program

from . import probe, replicas, tasks
from .cluster import Cluster, stop
from .faults import FAULTS, Stage, plan
from .loads import Ledger, Load
from .network import Network, NotPermitted, go_private, is_private
from .pipeline import Pipeline

CLIENTS = (tasks.LIBRDKAFKA, tasks.JAVA)
LOADS: dict[str, Callable[[Cluster, Mapping[str, Program]], Load]] = {
    "ledger": Ledger,
    "transactions": Pipeline,
}
PROBLEMS_SHOWN = 20

# Short timeouts fit many faults into a run, and on a busy machine they add failovers of their own.
SETTINGS = """\
controller.quorum.election.timeout.ms=400
broker.heartbeat.interval.ms=250
broker.session.timeout.ms=1500
leader.imbalance.check.interval.seconds=2
replica.lag.time.max.ms=1500
replica.fetch.wait.max.ms=200
replica.fetch.backoff.ms=200
replica.socket.timeout.ms=1500
auto.create.topics.enable=false
log.retention.check.interval.ms=500
log.segment.delete.delay.ms=0
log.cleaner.backoff.ms=500
log.cleaner.dedupe.buffer.size=1048576
offsets.topic.num.partitions=3
offsets.topic.segment.bytes=65536
transaction.state.log.num.partitions=3
transaction.state.log.segment.bytes=65536
group.initial.rebalance.delay.ms=0
group.consumer.heartbeat.interval.ms=300
group.consumer.session.timeout.ms=6000
spool.cores=2
spool.spin.us=0
"""


def say(text: str) -> None:
    """With the time of day in UTC, as in the nodes' logs."""
    now = time.time()
    print(f"{time.strftime('%H:%M:%S', time.gmtime(now))}.{int(now % 1 * 1000):03} {text}", flush=True)


def strike(args: argparse.Namespace, stage: Stage) -> str:
    kinds: Counter[str] = Counter()
    overlapping = 0
    stage.recover()
    for number, step in enumerate(islice(plan(args.seed, args.kinds), args.faults), 1):
        stage.dice, stage.was_whole = random.Random(step.seed), step.overlap_seconds is None
        if step.overlap_seconds is None:
            stage.recover()
        else:
            time.sleep(step.overlap_seconds)
            overlapping += 1
        say(f"fault {number}: {step.kind}" + ("" if stage.was_whole else ", without waiting for recovery"))
        FAULTS[step.kind](stage)
        stage.network.heal()
        stage.say("over")
        kinds[step.kind] += 1
    stage.recover()
    by_kind = ", ".join(f"{count} {kind}" for kind, count in sorted(kinds.items()))
    return f"{args.faults} faults, {overlapping} of them without waiting for recovery: {by_kind}"


def problems(cluster: Cluster, loads: Sequence[Load]) -> Iterator[str]:
    """Stops the cluster, to read its files."""
    for load in loads:
        yield from load.problems()
    cluster.wait(cluster.unwhole)
    partitions = cluster.ask(probe.view).partitions
    stop(*cluster.nodes)
    data = {node.id: node.data for node in cluster.nodes}
    topics = {topic.name: topic for load in loads for topic in load.topics}
    for partition in partitions:
        # The others are internal, and compacted.
        topic = topics.get(partition.rpartition(":")[0])
        compacted, expires = (topic.compacted, topic.expires) if topic else (True, False)
        yield from (f"{partition}: {each}" for each in replicas.problems(data, partition, compacted, expires))
    for node in cluster.nodes:
        lines = node.log.read_text(errors="replace").splitlines()
        yield from (f"{node}: {line}" for line in lines if "panicked" in line)


def run(args: argparse.Namespace, folder: Path) -> None:
    network = Network(subnet=1, count=3)
    cluster = Cluster(network.hosts, folder, args.spool, SETTINGS + "\n".join([*args.override, ""]))
    with contextlib.ExitStack() as stack:
        stack.callback(cluster.close)
        cluster.start()
        programs = {client.name: Program(client, cluster.bootstrap, folder) for client in CLIENTS}
        for program in programs.values():
            stack.callback(program.close)
        loads = [make(cluster, programs) for name, make in LOADS.items() if name in args.loads]
        for load in loads:
            load.start()
        faults = strike(args, Stage(cluster, network, loads, lambda text: say(f"  {text}"), random.Random()))
        for load in loads:
            load.finish()
        found = list(islice(problems(cluster, loads), PROBLEMS_SHOWN))
    require(not found, "\n".join(["the history is wrong; the first problems are:", *found]))
    print(
        faults, *(load.summary() for load in loads), "the history is right, and the replicas agree", sep="\n"
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/chaos.sh", description=__doc__)
    add = parser.add_argument
    add("--faults", type=int, default=200, metavar="N", help="default: 200, in about 15 minutes")
    add("--seed", type=int, default=random.randrange(1 << 32), help="default: a random one")
    add(
        "--kinds",
        nargs="+",
        choices=list(FAULTS),
        default=list(FAULTS),
        metavar="KIND",
        help="of %(choices)s",
    )
    add("--loads", nargs="+", choices=list(LOADS), default=["ledger"], help="default: ledger")
    add("--override", action="append", default=[], metavar="KEY=VALUE", help="a setting for every node")
    add(
        "--spool",
        type=Path,
        default=ROOT / "target/debug/spool",
        help="the binary (default: the debug build)",
    )
    add("--dir", type=Path, help="where to make the folder for data and logs (default: $TMPDIR or /tmp)")
    add("--keep", action="store_true", help="keep that folder after a clean run too")
    add("--skip-if-not-permitted", action="store_true", help="succeed where namespaces cannot be made")
    args = parser.parse_args()
    if args.faults < 0:
        parser.error("--faults must not be negative")
    if not args.spool.is_file():
        parser.error(f"{args.spool} is not there; run `cargo build`, or give --spool")
    if args.dir and not args.dir.is_dir():
        parser.error(f"--dir {args.dir} is not a directory")
    args.spool = args.spool.resolve()
    return args


def main() -> None:
    args = parse_arguments()
    if not is_private():
        tasks.prepare(*CLIENTS)
    try:
        go_private()
    except NotPermitted as refusal:
        if not args.skip_if_not_permitted:
            raise
        print(f"skipped the chaos run: {refusal}")
        return
    folder = Path(tempfile.mkdtemp(prefix="spool-chaos-", dir=args.dir)).resolve()
    say(f"seed {args.seed}, in {folder}")
    try:
        run(args, folder)
    except Failure as failure:
        args.keep = True
        raise Failure(f"{failure}\nThe seed was {args.seed}. The logs and the data are in {folder}") from None
    finally:
        if not args.keep:
            shutil.rmtree(folder)


if __name__ == "__main__":
    try:
        main()
    except Failure as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
