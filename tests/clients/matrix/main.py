"""Runs real Kafka clients through scenarios of producing, of consuming in groups, and of transactions."""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import clients
from admin import Admin
from broker import start_brokers
from clients import CLIENTS, Client
from group import Group
from launcher import ROOT, Failure, free_ports
from program import Program
from scenarios import CLUSTER_NODES, RESTARTS, Scenario, failover, scenarios_of
from wire import Refusal

# Scenarios mostly wait for heartbeats, so several share a core. Each has its own group and topics.
SCENARIOS_AT_ONCE = 12


class Run:
    """One client's way through one scenario."""

    def __init__(self, scenario: Scenario, program: Program, admin: Admin) -> None:
        self.scenario = scenario
        self.group = Group(f"{program.client.name}-{scenario.name}", program, admin, scenario.options)
        self.steps = self.play()
        self.seconds = 0.0
        self.passed: bool | None = None

    def play(self) -> Iterator[None]:
        yield from self.scenario.play(self.group) or ()
        self.group.check_stored()

    def advance(self) -> None:
        """Runs until the scenario ends, or wants the broker restarted."""
        started = time.monotonic()
        reason = ""
        try:
            next(self.steps)
        except StopIteration:
            self.passed = True
        except (Failure, Refusal, OSError) as failure:
            self.passed = False
            reason = f": {failure}"
        self.seconds += time.monotonic() - started
        if self.passed is not None:
            program = self.group.program
            what = f"{program.client.name} {program.version} {self.scenario.name} ({self.seconds:.1f} s)"
            sys.stdout.write(f"{'ok' if self.passed else 'FAILED'}: {what}{reason}\n")
            sys.stdout.flush()


def run_all(
    chosen: list[tuple[Client, list[Scenario]]], spool: Path | None, folder: Path, nodes: int
) -> list[Run]:
    # The pool is left last, since the end of the programs is what makes its scenarios give up.
    with ThreadPoolExecutor(SCENARIOS_AT_ONCE) as pool, contextlib.ExitStack() as stack:
        brokers = start_brokers(stack, folder, spool, free_ports(2 * nodes))
        admin = Admin({broker.node: broker.port for broker in brokers})
        admin.create_topic("first", partitions=1)
        admin.committed("first")
        bootstrap = ",".join(f"127.0.0.1:{broker.port}" for broker in brokers)
        runs = []
        for client, scenarios in chosen:
            program = stack.enter_context(contextlib.closing(Program(client, bootstrap, folder)))
            runs += [Run(scenario, program, admin) for scenario in scenarios]

        def advance(is_failover: bool) -> bool:
            """Continues the failover scenarios, or the others. Returns whether any is unfinished."""
            due = [
                run for run in runs if run.passed is None and (run.scenario.play is failover) == is_failover
            ]
            list(pool.map(Run.advance, due))
            return any(run.passed is None for run in due)

        def restart(how: signal.Signals, meanwhile: Callable[[], object]) -> None:
            for broker in brokers:
                print(f"restarting broker {broker.node} with {how.name}", flush=True)
                with broker.stopped(how):
                    meanwhile()
                admin.wait_until_whole()

        for how in RESTARTS:
            if advance(is_failover=False):
                restart(how, lambda: None)
        advance(is_failover=False)
        if advance(is_failover=True):
            restart(signal.SIGKILL, lambda: advance(is_failover=True))
            advance(is_failover=True)
        for broker in brokers:
            broker.require_running()
        return runs


def parse_arguments() -> tuple[argparse.Namespace, list[tuple[Client, list[Scenario]]]]:
    names = [client.name for client in CLIENTS]
    parser = argparse.ArgumentParser(prog="scripts/client-matrix.sh", description=__doc__)
    parser.add_argument("clients", nargs="*", metavar="CLIENT", help=f"{', '.join(names)} (default: all)")
    parser.add_argument(
        "--scenario",
        action="append",
        metavar="TEXT",
        help="only scenarios with this in their name; may be repeated",
    )
    parser.add_argument(
        "--cluster", action="store_true", help="use three nodes, and three replicas of everything"
    )
    broker = parser.add_mutually_exclusive_group()
    broker.add_argument("--spool", type=Path, metavar="BINARY", help="default: a fresh debug build")
    broker.add_argument("--kafka", action="store_true", help="use Apache Kafka, to check the scenarios")
    arguments = parser.parse_args()
    for name in set(arguments.clients) - set(names):
        parser.error(f"{name} is no client; choose from {', '.join(names)}")
    texts = arguments.scenario or [""]
    chosen = [
        (client, scenarios)
        for client in CLIENTS
        if client.name in (arguments.clients or names)
        and (
            scenarios := [
                each
                for each in scenarios_of(client, arguments.cluster)
                if any(text in each.name for text in texts)
            ]
        )
    ]
    if not chosen:
        parser.error(f"no scenario of these clients has {' or '.join(texts)} in its name")
    return arguments, chosen


def build_spool() -> Path:
    subprocess.run(
        ["cargo", "build", "--locked", "--quiet", "--manifest-path", ROOT / "Cargo.toml"], check=True
    )
    return Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug" / "spool"


def main() -> int:
    arguments, chosen = parse_arguments()
    # So that the broker and the clients are stopped on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    clients.build(client for client, _ in chosen)
    spool = None if arguments.kafka else arguments.spool or build_spool()
    folder = Path(tempfile.mkdtemp(prefix="run-", dir=clients.BUILT))
    try:
        runs = run_all(chosen, spool, folder, CLUSTER_NODES if arguments.cluster else 1)
    except (Failure, Refusal, ConnectionError, subprocess.TimeoutExpired) as failure:
        print(f"FAILED: {failure}")
    else:
        failed = sum(not run.passed for run in runs)
        print(f"{len(runs) - failed} passed, {failed} failed")
        if not failed:
            shutil.rmtree(folder)
            return 0
    for log in sorted(folder.glob("broker-*.log")):
        print(f"{log.name} ends:", *log.read_text().splitlines()[-10:], sep="\n  ")
    print(f"The logs, the clients' events and the data are in {folder}")
    return 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
