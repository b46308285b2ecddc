#!/usr/bin/env python3
"""Starts spool, Apache Kafka and the floor, and has `spool bench compare` or `spool bench sweep` measure them.

All start from the same properties, on the same CPU, and take the load from another CPU. Build with
`cargo build --release --features yardsticks` first. The default run takes about 75 minutes.
With --before, an older spool takes the place of each row's baseline, and Kafka and the floor do not run.
The rows `threads` and `threads-spread` always compare the two values of spool.io in the binary of --spool.
"""

import argparse
import contextlib
import statistics
from dataclasses import replace

from brokers import Broker, Contender, running, warmed
from common import BEFORE, begin, compare, parse_arguments, report, turns
from launcher import Failure, run_main
from rows import KAFKA, NEW_KAFKA, ROWS, SPOOL, THREADS
from starts import STARTS


def sides_of(sides: tuple[Contender, ...], args: argparse.Namespace) -> list[Contender]:
    subject = sides[:2][-1]
    # An older binary may have only one back end.
    if args.before and subject != THREADS:
        return [replace(subject, name=BEFORE, binary=args.before), subject]
    return [side for side in sides if not (side.kind == "kafka" and args.spool_only)]


def measure(key: str, args: argparse.Namespace, kafka: Broker | None) -> None:
    row, flags = ROWS[key], []
    with contextlib.ExitStack() as stack:
        for side in sides_of(row.sides, args):
            broker = kafka if kafka and side == KAFKA else stack.enter_context(warmed(side, args))
            broker.warm(row.load, args.kafka_warmup * row.warmup_share)
            flags += broker.flags(is_named=True)
        runs = f"--repeats {args.repeats} --warmup {row.lead_seconds}s --duration {args.duration}s"
        command = f"sweep --p99 {row.bound} --time-limit 5m" if row.bound else f"compare {runs}"
        compare(
            args, key, row.title, f"{command} {row.load}", flags + [f"--vary={row.vary}"] * bool(row.vary)
        )


def measure_starts(key: str, args: argparse.Namespace) -> None:
    """Each run has a new process, which the script starts, and so times."""
    (title, trial), sides = STARTS[key], sides_of((NEW_KAFKA, SPOOL), args)
    figures: dict[str, list[float]] = {}
    for _, side in turns(sides, args.repeats):
        with running(side, args) as broker:
            for unit, value in trial(broker).items():
                figures.setdefault(f"{side.name}, {unit}", []).append(value)
    lines = (
        f"{name}: {statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})\n"
        for name, values in figures.items()
    )
    report(args, title, "".join(lines))


def main() -> None:
    args = parse_arguments(__doc__, [*ROWS, *STARTS], "versus-kafka")
    if len(args.cpus) < 2:
        raise Failure("this needs two CPUs, one for the broker and one for the load")
    keys, starts = ([key for key in rows if key in args.rows] for rows in (ROWS, STARTS))
    begin(args, bool(starts) or any(ROWS[key].sides[0].kind == "kafka" for key in keys))
    sharing = [key for key in keys if KAFKA in ROWS[key].sides and not args.spool_only]
    if sharing:
        with warmed(KAFKA, args) as kafka:
            for key in sharing:
                measure(key, args, kafka)
    for key in keys:
        if key not in sharing:
            measure(key, args, None)
    for key in starts:
        measure_starts(key, args)


if __name__ == "__main__":
    run_main(main)
