"""What the chaos run and the upgrade share: the nodes' settings, the clients, a folder, and the last checks."""

import argparse
import contextlib
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from checks import require
from launcher import ROOT, Failure
from program import Program

from . import probe, tasks
from .cluster import Cluster, stop
from .loads import Topic
from .repairs import disagreements

CLIENTS = (tasks.LIBRDKAFKA, tasks.JAVA)
PROBLEMS_SHOWN = 20

# Short timeouts fit many faults into a run, and on a busy machine they add failovers of their own.
# Segments roll every few seconds, so that even a short run has closed ones to damage.
SETTINGS = f"""\
controller.quorum.election.timeout.ms=400
broker.heartbeat.interval.ms=250
broker.session.timeout.ms=1500
leader.imbalance.check.interval.seconds=2
replica.lag.time.max.ms=1500
replica.fetch.wait.max.ms=200
replica.fetch.backoff.ms=200
replica.socket.timeout.ms=1500
log.roll.ms=4000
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
spool.metrics.listener=0.0.0.0:{probe.METRICS_PORT}
"""


def say(text: str) -> None:
    """With the time of day in UTC, as in the nodes' logs."""
    now = time.time()
    print(f"{time.strftime('%H:%M:%S', time.gmtime(now))}.{int(now % 1 * 1000):03} {text}", flush=True)


def parse_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Adds the flags for the binary and for the folder to the caller's own."""
    add = parser.add_argument
    add(
        "--spool",
        type=Path,
        default=ROOT / "target/debug/spool",
        help="the binary to test (default: the debug build)",
    )
    add("--dir", type=Path, help="where to make the folder for data and logs (default: $TMPDIR or /tmp)")
    add("--keep", action="store_true", help="keep that folder after a clean run too")
    args = parser.parse_args()
    if not args.spool.is_file():
        parser.error(f"{args.spool} is not there; run `cargo build`, or give --spool")
    if args.dir and not args.dir.is_dir():
        parser.error(f"--dir {args.dir} is not a directory")
    args.spool = args.spool.resolve()
    return args


@contextlib.contextmanager
def scratch_folder(prefix: str, parent: Path | None, keep: bool) -> Iterator[Path]:
    """A temporary folder, which is kept if `keep` is set or the run fails."""
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent)).resolve()
    try:
        yield folder
    except Failure as failure:
        keep = True
        raise Failure(f"{failure}\nThe logs and the data are in {folder}") from None
    finally:
        if not keep:
            shutil.rmtree(folder)


@contextlib.contextmanager
def running(cluster: Cluster, folder: Path) -> Iterator[dict[str, Program]]:
    """Starts the nodes, and a program for each client."""
    with contextlib.ExitStack() as stack:
        stack.callback(cluster.close)
        cluster.start()
        programs = {client.name: Program(client, cluster.bootstrap, folder) for client in CLIENTS}
        for program in programs.values():
            stack.callback(program.close)
        yield programs


def problems_on_disk(cluster: Cluster, topics: Sequence[Topic]) -> Iterator[str]:
    """Stops the cluster, to read its files."""
    cluster.wait(cluster.why_degraded)
    partitions = cluster.ask(probe.view).partitions
    stop(*cluster.nodes)
    for partition, placement in partitions.items():
        data = {node.id: node.data for node in cluster.nodes if node.id in placement.replicas}
        yield from (f"{partition}: {each}" for each in disagreements(data, partition, topics))
    for node in cluster.nodes:
        lines = node.log.read_text(errors="replace").splitlines()
        yield from (f"{node}: {line}" for line in lines if "panicked" in line)


def require_none(problems: Iterable[str]) -> None:
    found = list(islice(problems, PROBLEMS_SHOWN))
    require(not found, "\n".join(["the history is wrong; the first problems are:", *found]))
