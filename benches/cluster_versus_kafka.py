#!/usr/bin/env python3
"""Starts three nodes of spool and three of Apache Kafka, and has `spool bench` measure their rates and pauses.

Both clusters start from the same properties and take the same loads, and everything shares the machine's
CPUs. Build with `cargo build --release` first. It runs in network namespaces of its own, and needs nftables.
The default run takes about 30 minutes.
"""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))

from chaos.cluster import Cluster
from chaos.network import Host, Network, go_private, is_private, loopback
from common import (
    BEFORE,
    LARGE,
    RETAINED,
    SMALL,
    STORAGE_AND_SOCKETS,
    begin,
    bench,
    compare,
    output_of,
    parse_arguments,
    report,
    say,
    turns,
)
from faults import Rig
from launcher import KAFKA_SCRIPT, run_main

KAFKA, SPOOL = "Kafka", "spool"
# For the rates. The pauses are measured with the default of every setting.
TUNED = (
    STORAGE_AND_SOCKETS + "replica.socket.receive.buffer.bytes=-1\nnum.network.threads=1\nnum.io.threads=1\n"
)
REPLICATED = "--replicas 3 --acks all --topic-config min.insync.replicas=2"

# Each with its title, its load, and its share of --kafka-warmup. Three JVMs compile on the same CPUs.
RATES = {
    "small": (
        "One 1 KiB record a request, 8 producers with 5 in flight, 1 partition",
        f"{SMALL} --connections 8",
        2,
    ),
    "small-spread": ("The same over 3 partitions", f"{SMALL} --connections 8 --partitions 3", 0.5),
    "latency": (
        "1,000 records/s of 1 KiB, 1 partition",
        f"{SMALL} --connections 1 --rate 1000 --spin 0",
        0.75,
    ),
    "large": (
        "1 MB batches, 4 producers with 2 in flight, 1 partition",
        f"produce {LARGE} --connections 4 --in-flight 2 {RETAINED}",
        0.33,
    ),
}
PAUSES: dict[str, tuple[str, Callable[[Rig, Path], None]]] = {
    "kill": ("kill -9 of a leader", Rig.kill_leader),
    "kill-controller": ("kill -9 of a leader that is the active controller", Rig.kill_controller),
    "freeze": ("SIGSTOP of a leader", Rig.freeze_leader),
    "freeze-controller": ("SIGSTOP of a leader that is the active controller", Rig.freeze_controller),
    "cut": ("A leader's link is cut", Rig.cut_leader),
    "rolling": ("A rolling restart with SIGTERM", Rig.rolling_restart),
    "busy": ("No fault, and every CPU overloaded", Rig.overload),
}
# Each has many events of its own.
RUN_ONCE = ("rolling", "busy")


@contextlib.contextmanager
def started(side: str, hosts: Sequence[Host], settings: str, args: argparse.Namespace) -> Iterator[Cluster]:
    spool = {KAFKA: None, BEFORE: args.before, SPOOL: args.spool}[side]
    if spool:
        settings += "\n".join([*args.override, ""])
    with tempfile.TemporaryDirectory(prefix="spool-versus-", dir=args.dir) as folder:
        cluster = Cluster(hosts, Path(folder), spool, settings)
        with contextlib.closing(cluster):
            cluster.start()
            yield cluster


def measure_rates(keys: Sequence[str], sides: Sequence[str], args: argparse.Namespace) -> None:
    with contextlib.ExitStack() as stack:
        clusters = {
            side: stack.enter_context(started(side, loopback(subnet, 3), TUNED, args))
            for subnet, side in enumerate(sides, 1)
        }
        # Kafka's JIT needs the first load whichever rows are asked for.
        for key in dict.fromkeys(["small", *keys]):
            (title, load, warmup_share), flags = RATES[key], []
            for side, cluster in clusters.items():
                seconds = args.kafka_warmup * warmup_share if side == KAFKA else 2
                say(f"{key}: warming {side} for {seconds:g} s")
                bench(
                    args.spool,
                    f"{load} {REPLICATED} --warmup 0 --duration {seconds}s",
                    ["-b", cluster.bootstrap],
                )
                cluster.wait(cluster.why_degraded)
                flags += [
                    "-b",
                    f"{side}={cluster.bootstrap}",
                    *(f"--broker-pid={node.pid}" for node in cluster.nodes),
                ]
            if key in keys:
                runs = f"--repeats {args.repeats} --warmup 1s --duration {args.duration}s"
                compare(args, key, title, f"compare {load} {REPLICATED} {runs}", flags)


def measure_pauses(keys: Sequence[str], sides: Sequence[str], args: argparse.Namespace) -> None:
    with contextlib.ExitStack() as stack:
        rigs = []
        for subnet, side in enumerate(sides, 1):
            network = Network(subnet, 3)
            rigs.append(
                Rig(side, stack.enter_context(started(side, network.hosts, "", args)), network, args.spool)
            )
        for key in keys:
            (title, fault), runs = PAUSES[key], []
            for repeat, rig in turns(rigs, 1 if key in RUN_ONCE else args.repeats):
                say(f"{key}: {rig.name}, run {repeat + 1}")
                runs.append(args.output / f"{key}-{rig.name}-{repeat + 1}.json")
                fault(rig, runs[-1])
                rig.cluster.wait(rig.cluster.why_degraded)
            page = f"--html={args.output / key}.html"
            report(args, title, output_of([args.spool, "compare", "--repeats", page, *runs]))


def main() -> None:
    args = parse_arguments(__doc__, [*RATES, *PAUSES], "cluster-versus-kafka")
    rates, pauses = ([key for key in rows if key in args.rows] for rows in (RATES, PAUSES))
    if not args.spool_only and not is_private():
        # Its own namespace has no way to Maven Central.
        output_of([KAFKA_SCRIPT, "libs"])
    go_private()
    begin(args, needs_kafka=True)
    sides = [*([BEFORE] if args.before else [] if args.spool_only else [KAFKA]), SPOOL]
    if rates:
        measure_rates(rates, sides, args)
    if pauses:
        measure_pauses(pauses, sides, args)


if __name__ == "__main__":
    run_main(main)
