"""What the scripts beside Apache Kafka share: their flags, and the calls of `spool bench` and `spool compare`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))

from launcher import KAFKA_SCRIPT, ROOT, Failure

T = TypeVar("T")

# The side of --before.
BEFORE = "Before"
# Without a delete delay, Kafka halts when retention closes a segment that it is still syncing.
STORAGE_AND_SOCKETS = """\
socket.send.buffer.bytes=-1
socket.receive.buffer.bytes=-1
log.segment.bytes=67108864
log.retention.check.interval.ms=500
log.segment.delete.delay.ms=2000
log.initial.task.delay.ms=0
"""

# Retention keeps the page cache in use small.
RETAINED = f"--max-disk 8GiB --topic-config retention.bytes={128 << 20}"
SMALL = f"produce --record-size 1KiB --batch-records 1 --in-flight 5 {RETAINED}"
# 960 records of 1 KiB make a batch of 0.99 MB. A fetch size just under that gets exactly one.
LARGE = "--record-size 1KiB --batch-records 960"


def output_of(command: Sequence[str | Path]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise Failure(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def bench(spool: Path, flags: str, brokers: Sequence[str]) -> dict[str, Any]:
    """Runs one load for its effect or its figures, and keeps no file."""
    with tempfile.TemporaryDirectory() as folder:
        output_of([spool, "bench", *flags.split(), *brokers, f"--output={folder}/run.json"])
        result: dict[str, Any] = json.loads(Path(folder, "run.json").read_text())
        return result


def report(args: argparse.Namespace, title: str, text: str) -> None:
    """Prints a row's report, and adds it to the file of all rows."""
    section = f"## {title}\n\n{text}\n"
    print(section, end="", flush=True)
    with (args.output / "report.txt").open("a") as file:
        file.write(section)


def compare(args: argparse.Namespace, key: str, title: str, flags: str, brokers: Sequence[str]) -> None:
    """`flags` begin with a command of `spool bench`."""
    say(f"{key}: measuring")
    command = [args.spool, "bench", *flags.split(), *brokers, f"--output={args.output / key}.json"]
    report(args, title, output_of(command))


def turns(sides: Sequence[T], repeats: int) -> Iterator[tuple[int, T]]:
    """For runs that a script has to make one by one. Neither side always goes first."""
    for repeat in range(repeats):
        for side in reversed(sides) if repeat % 2 else sides:
            yield repeat, side


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def find_kafka(args: argparse.Namespace) -> None:
    """Once, so that no start includes a download or a search."""
    libs = Path(output_of([KAFKA_SCRIPT, "libs"]).strip()).resolve()
    os.environ["KAFKA_LIBS"] = str(libs)
    notes = [f"The peer is {jar.stem}.\n" for jar in libs.glob("kafka_2*.jar")]
    if args.kafka_warmup < 60:
        notes.append(f"It was warmed for only {args.kafka_warmup:g} s, which is unfair to it.\n")
    report(args, "Kafka", "".join(notes))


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
        help="the folder for report.txt, and each row's results and page (default: in spool-results/)",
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


def begin(args: argparse.Namespace, needs_kafka: bool) -> None:
    args.output.mkdir(parents=True, exist_ok=True)
    directory = args.dir or tempfile.gettempdir()
    if output_of(["stat", "--file-system", "--format=%T", directory]).strip() == "tmpfs":
        report(args, "Warning", f"{directory} is a tmpfs, so no disk is measured; choose one with --dir\n")
    if needs_kafka and not args.spool_only:
        find_kafka(args)
