"""Runs three spool nodes and real clients through seeded faults, and checks that nothing was lost."""

import argparse
import random
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path

from launcher import Failure, run_main, skip
from program import Program

from . import disk_faults, harness, tasks
from .backups import Backups
from .cluster import REPLICATION, Cluster
from .deletions import Deletions
from .harness import CLIENTS, SETTINGS, say
from .loads import Ledger, Load
from .network import Network, NotPermitted, go_private, is_private
from .new_topics import NewTopics
from .pipeline import Pipeline
from .plan import FAULTS, FULL_RUN, Tally, plan
from .repairs import Repairs
from .stage import Stage

LOADS: dict[str, Callable[[Cluster, Mapping[str, Program]], Load]] = {
    "ledger": Ledger,
    "transactions": Pipeline,
    "new-topics": NewTopics,
}
DEFAULT_LOADS = ["ledger", "new-topics"]


def strike(args: argparse.Namespace, stage: Stage) -> Tally:
    tally = Tally(args.kinds)
    stage.recover()
    disk_faults.take_first_backups(stage)
    for number, step in enumerate(islice(plan(args.seed, args.kinds), args.faults), 1):
        if step.overlap_seconds is None:
            stage.recover()
        else:
            time.sleep(step.overlap_seconds)
        say(f"fault {number}: {step.kind}" + ("" if stage.was_whole else ", without waiting for recovery"))
        stage.dice = random.Random(step.seed)
        FAULTS[step.kind](stage)
        stage.network.heal()
        stage.say("over")
        # A fault that destroys data may have waited after all.
        tally.add(step.kind, overlapped=not stage.was_whole)
        stage.was_whole = False
    stage.recover()
    stage.await_all_copies()
    return tally


def problems(stage: Stage, programs: Mapping[str, Program]) -> Iterator[str]:
    for load in stage.loads:
        yield from load.problems()
    yield from stage.deletions.problems()
    yield from stage.repairs.problems(
        each for program in programs.values() for each in tasks.damage_met(program)
    )
    yield from harness.problems_on_disk(stage.cluster, [*stage.topics, *stage.deletions.topics])


def release_settings(spool: Path) -> str:
    """Release 0.1.0, whose losses show that the checks work, has no scrub and makes one replica by default."""
    version = subprocess.run([spool, "--version"], capture_output=True, text=True, check=False).stdout.split()
    # The scrub rests in proportion to its last pass, and faults wait for what it finds.
    return REPLICATION if version[1:2] == ["0.1.0"] else f"spool.scrub.bytes.per.second={1 << 30}\n"


def run(args: argparse.Namespace, folder: Path) -> None:
    network = Network(subnet=1, count=3)
    settings = SETTINGS + release_settings(args.spool) + "\n".join([*args.override, ""])
    cluster = Cluster(network.hosts, folder, args.spool, settings, replication="")
    with harness.running(cluster, folder) as programs:
        loads = [make(cluster, programs) for name, make in LOADS.items() if name in args.loads]
        deletions = Deletions(cluster, programs)
        deletions.start()
        for load in loads:
            load.start()
        repairs = Repairs(cluster, [*deletions.topics, *(topic for load in loads for topic in load.topics)])
        backups = Backups(folder / "backups")
        stage = Stage(
            cluster,
            network,
            loads,
            deletions,
            repairs,
            backups,
            lambda text: say(f"  {text}"),
            random.Random(),
        )
        tally = strike(args, stage)
        for load in loads:
            load.finish()
        harness.require_none(problems(stage, programs))
    harness.require_none(tally.problems())
    summaries = [tally.summary(), repairs.summary(), *(load.summary() for load in loads)]
    print(*summaries, "the history is right, and the replicas agree", sep="\n")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/chaos.sh", description=__doc__)
    add = parser.add_argument
    add("--faults", type=int, default=FULL_RUN, metavar="N", help="default: %(default)s, in about 20 minutes")
    add("--seed", type=int, default=random.randrange(1 << 32), help="default: a random one")
    add(
        "--kinds",
        nargs="+",
        choices=list(FAULTS),
        default=list(FAULTS),
        metavar="KIND",
        help="of %(choices)s",
    )
    add(
        "--loads",
        nargs="+",
        choices=list(LOADS),
        default=DEFAULT_LOADS,
        help=f"default: {' '.join(DEFAULT_LOADS)}",
    )
    add("--override", action="append", default=[], metavar="KEY=VALUE", help="a setting for every node")
    add("--skip-if-not-permitted", action="store_true", help="succeed where namespaces cannot be made")
    args = harness.parse_arguments(parser)
    if args.faults < 0:
        parser.error("--faults must not be negative")
    if set(args.loads) == {"new-topics"}:
        parser.error("the faults need topics to strike at; add ledger or transactions to --loads")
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
        skip(f"the chaos run of {' and '.join(args.loads)}", str(refusal))
        return
    with harness.scratch_folder("spool-chaos-", args.dir, args.keep) as folder:
        say(f"seed {args.seed}, in {folder}")
        try:
            run(args, folder)
        except Failure as failure:
            raise Failure(f"{failure}\nThe seed was {args.seed}") from None


if __name__ == "__main__":
    run_main(main)
