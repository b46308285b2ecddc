"""What the benchmarks beside Apache Kafka share: flags, loads, taking turns, and the table."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))

from launcher import KAFKA_SCRIPT, ROOT, Failure, back_end

T = TypeVar("T")
Result = dict[str, Any]

# The side of --before.
BEFORE = "Before"
# A broker deletes the last run's topic in the background, on the CPU that the next run needs.
# This and the next run's warm-up outlast the delete delay.
SETTLE_SECONDS = 1.2

# Without a delete delay, Kafka halts when retention closes a segment that it is still syncing.
STORAGE_AND_SOCKETS = """\
socket.send.buffer.bytes=-1
socket.receive.buffer.bytes=-1
log.segment.bytes=67108864
log.retention.check.interval.ms=500
log.segment.delete.delay.ms=2000
log.initial.task.delay.ms=0
"""

SMALL = "produce --record-size 1KiB --batch-records 1 --in-flight 5"
# 960 records of 1 KiB make a batch of 0.99 MB. A fetch size just under that gets exactly one.
LARGE = "--record-size 1KiB --batch-records 960"


@dataclass(frozen=True)
class Figure:
    """A number taken from a result, with the bound on its ratio to the baseline's."""

    unit: str
    of: Callable[[Result], float]
    at_least: float | None = None
    at_most: float | None = None
    # For a count that must be zero in every run.
    never: bool = False


def bench_load(spool: Path, flags: Sequence[str], name: str, output: Path) -> Result:
    command: list[str | Path] = [
        spool,
        "bench",
        *flags,
        "--name",
        name,
        "--output",
        output,
        "--max-disk",
        "8GiB",
    ]
    if flags[0] != "consume":
        command += ["--topic-config", f"retention.bytes={128 << 20}"]
    output_of(command)
    result: Result = json.loads(output.read_text())
    return result


def turns(sides: Sequence[T], repeats: int) -> Iterator[tuple[int, T]]:
    """Neither side always goes first."""
    for repeat in range(repeats):
        for side in reversed(sides) if repeat % 2 else sides:
            yield repeat, side


def output_of(command: Sequence[str | Path], directory: Path | None = None) -> str:
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise Failure(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 or isinstance(value, int) else f"{value:#.3g}"


def summary(values: list[float]) -> str:
    if not values:
        return "-"
    spread = f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
    return number(statistics.median(values)) + spread


def judge(figure: Figure, baseline: list[float], subject: list[float]) -> list[str]:
    """The ratio of the medians, its target, and whether that is met."""
    if figure.never:
        return ["", "0", "**no**" if any(subject) else "yes"]
    ratio = statistics.median(subject) / statistics.median(baseline) if any(baseline) else None
    target, met = "", None
    if figure.at_least is not None:
        target, met = f"≥ {figure.at_least:g}x", ratio and ratio >= figure.at_least
    if figure.at_most is not None:
        target, met = f"≤ {figure.at_most:g}x", ratio and ratio <= figure.at_most
    verdict = "" if met is None else "yes" if met else "**no**"
    return ["-" if ratio is None else f"{number(ratio)}x", target, verdict]


def say_result(where: str, figures: Sequence[Figure], result: Result) -> None:
    say(f"{where}: " + ", ".join(f"{number(figure.of(result))} {figure.unit}" for figure in figures))


def table_head(baseline: str, with_floor: bool = False) -> list[str]:
    return [
        f"| Load | Measure | {baseline} | spool | Ratio | Target | Met |" + " Floor |" * with_floor,
        "|---|---|--:|--:|--:|--:|---|" + "--:|" * with_floor,
    ]


def table_rows(
    title: str,
    figures: Sequence[Figure],
    baseline: Sequence[Result],
    subject: Sequence[Result],
    floor: Sequence[Result] | None = None,
) -> Iterator[str]:
    for index, figure in enumerate(figures):
        theirs, ours, bare = ([figure.of(run) for run in runs] for runs in (baseline, subject, floor or []))
        cells = [
            "" if index else title,
            figure.unit,
            summary(theirs),
            summary(ours),
            *judge(figure, theirs, ours),
        ]
        yield "| " + " | ".join(cells if floor is None else [*cells, summary(bare)]) + " |"


def without_targets(figures: Sequence[Figure]) -> tuple[Figure, ...]:
    """For --before, since the targets are ratios to other baselines."""
    return tuple(replace(figure, at_least=None, at_most=None) for figure in figures)


def settings_note(args: argparse.Namespace) -> str:
    note = f"spool ran with `{' '.join([*args.override, *back_end(args.spool)])}`."
    if args.before:
        note += f" Before is {args.before}, with `{' '.join([*args.override, *back_end(args.before)])}`."
    return note


def publish(args: argparse.Namespace, table: str) -> None:
    (args.output / "table.md").write_text(table)
    print(table, end="")
    say(f"saved this page as table.md, with each run, in {args.output}")


def disk_notes(args: argparse.Namespace) -> list[str]:
    directory = args.dir or tempfile.gettempdir()
    if output_of(["stat", "--file-system", "--format=%T", directory]).strip() == "tmpfs":
        return [f"{directory} is a tmpfs, so no disk was measured; choose one with --dir"]
    return []


def find_kafka(args: argparse.Namespace) -> list[str]:
    """Once, so that no start includes a download or a search. Returns notes for the table."""
    libs = Path(output_of([KAFKA_SCRIPT, "libs"]).strip()).resolve()
    os.environ["KAFKA_LIBS"] = str(libs)
    notes = [f"The peer is {jar.stem}." for jar in libs.glob("kafka_2*.jar")]
    if args.kafka_warmup < 60:
        notes.append(f"Kafka was warmed for only {args.kafka_warmup:g} s, which is unfair to it.")
    return notes


def parse_arguments(description: str, rows: Sequence[str], name: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--rows", nargs="+", choices=rows, default=rows, help="default: all")
    add("--repeats", type=int, default=5, metavar="N", help="runs of each broker (default: 5)")
    add("--duration", type=float, default=3, metavar="SECONDS", help="of each run (default: 3)")
    add("--spool-only", action="store_true", help="do not run Kafka")
    add(
        "--kafka-warmup",
        type=float,
        default=60,
        metavar="SECONDS",
        help="of small requests, and in proportion for each row; less is unfair (default: 60)",
    )
    add("--override", action="append", default=[], metavar="KEY=VALUE", help="a setting for spool")
    add(
        "--sync",
        choices=("background", "acks-all"),
        default="background",
        help="spool.sync: as Kafka does it, or spool's own default (default: background)",
    )
    add("--spool", type=Path, default=ROOT / "target/release/spool", help="the binary")
    add(
        "--before",
        type=Path,
        metavar="BINARY",
        help="an older spool, which takes turns with --spool in Kafka's place; --spool makes the load of both",
    )
    add("--dir", type=Path, help="where the brokers keep their data (default: $TMPDIR or /tmp)")
    add(
        "--output",
        type=Path,
        default=Path("spool-results") / time.strftime(f"{name}-%Y%m%d-%H%M%S"),
        help="the folder for the table and each run's result (default: in spool-results/)",
    )
    parser.set_defaults(cpus=sorted(os.sched_getaffinity(0)))
    args = parser.parse_args()
    args.override.insert(0, f"spool.sync={args.sync}")
    if min(args.repeats, args.duration, args.kafka_warmup) <= 0:
        parser.error("--repeats, --duration and --kafka-warmup must be above zero")
    if not args.spool.is_file():
        parser.error(f"{args.spool} is not there; run `cargo build --release`, or give --spool")
    if args.before and not args.before.is_file():
        parser.error(f"--before {args.before} is not there")
    if args.dir and not args.dir.is_dir():
        parser.error(f"--dir {args.dir} is not a directory")
    args.spool, args.output = args.spool.resolve(), args.output.resolve()
    args.dir = args.dir and args.dir.resolve()
    args.before = args.before and args.before.resolve()
    args.spool_only |= bool(args.before)
    return args


def run_main(main: Callable[[], None]) -> None:
    try:
        main()
    except Failure as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
