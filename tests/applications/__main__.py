"""Runs Kafka Streams, Kafka Connect and Flink on three nodes, kills both, and checks for exactly once."""

import argparse
import contextlib
import shutil
import subprocess
import tempfile
from pathlib import Path

from checks import require
from launcher import ROOT, Failure, free_ports, run_main

from .cluster import UNANSWERED, Cluster
from .programs import APPLICATIONS, Setting
from .trial import Trial, say

NODE_PORTS, PORTS = 6, 8


def run(args: argparse.Namespace, name: str, folder: Path) -> list[str]:
    ports = list(range(args.port, args.port + PORTS)) if args.port else free_ports(PORTS)
    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack, folder, None if args.kafka else args.spool, ports[:NODE_PORTS])
        application = APPLICATIONS[name](Setting(cluster, folder, ports[NODE_PORTS:], not args.at_least_once))
        stack.callback(application.kill)
        reader = stack.enter_context(cluster.reader("read_committed"))
        return Trial(cluster, application, reader).run(args.rounds)


def passes(args: argparse.Namespace, name: str) -> bool:
    folder = Path(tempfile.mkdtemp(prefix=f"spool-{name}-")).resolve()
    say(f"{name}, in {folder}")
    try:
        findings = run(args, name, folder)
    except (Failure, *UNANSWERED) as failure:
        say(f"{name} FAILED: {failure}\nThe logs and the data are in {folder}")
        return False
    say("\n  ".join([f"{name} passed:", *findings]))
    if not args.keep:
        shutil.rmtree(folder)
    return True


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/applications.sh", description=__doc__)
    add = parser.add_argument
    add("checks", nargs="*", metavar="CHECK", help=f"of {', '.join(APPLICATIONS)} (default: all)")
    add(
        "--rounds",
        type=int,
        default=4,
        metavar="N",
        help="kills of a broker and of the application (default: 4)",
    )
    add("--port", type=int, help=f"the first of {PORTS} ports on loopback (default: free ones)")
    add("--at-least-once", action="store_true", help="turn transactions off, to see the checks fail")
    add("--keep", action="store_true", help="keep the logs and the data of a check that passes too")
    broker = parser.add_mutually_exclusive_group().add_argument
    broker(
        "--spool",
        type=Path,
        default=ROOT / "target/debug/spool",
        metavar="BIN",
        help="default: the debug build",
    )
    broker("--kafka", action="store_true", help="run Apache Kafka, to check the checks")
    args = parser.parse_args()
    for name in args.checks:
        if name not in APPLICATIONS:
            parser.error(f"{name} is no check; choose from {', '.join(APPLICATIONS)}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.port is not None and not 0 < args.port <= 65536 - PORTS:
        parser.error(f"--port takes a number from 1 to {65536 - PORTS}")
    if not args.kafka and not args.spool.is_file():
        parser.error(f"{args.spool} is not there; run `cargo build`, or give --spool")
    args.spool = args.spool.resolve()
    args.checks = args.checks or list(APPLICATIONS)
    return args


def main() -> None:
    args = parse_arguments()
    targets = [APPLICATIONS[name].make_target for name in args.checks]
    make = subprocess.run(["make", "--silent", "-C", Path(__file__).parent, *targets], check=False)
    require(make.returncode == 0, "cannot build the applications, which needs JDK 17 and Maven; see above")
    failed = [name for name in args.checks if not passes(args, name)]
    require(not failed, f"these checks failed: {', '.join(failed)}")


if __name__ == "__main__":
    run_main(main)
