"""Upgrades a cluster of the last release one node at a time under load, and checks its feature level."""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from checks import expect, require
from launcher import ROOT, Failure, run_main

from . import harness, tasks
from .cluster import Cluster, Node, kill, stop
from .harness import CLIENTS, SETTINGS, say
from .loads import Ledger, Load
from .network import Network, go_private, is_private, run
from .pipeline import Pipeline
from .stage import recover

# Release 0.1.0, which is at feature level 1.
OLD_COMMIT = "a29e647"
HOLD = "spool.feature.level=1"
RISEN, TOO_OLD = "the cluster's feature level is now 2", "upgrade the older node"
NODES = 4


def build_old() -> Path:
    home = ROOT / "target" / "upgrade" / OLD_COMMIT
    binary, source = home / "spool", home / "source"
    if not binary.is_file():
        say(f"building {OLD_COMMIT} in {home}")
        source.mkdir(parents=True, exist_ok=True)
        try:
            run("git", "-C", str(ROOT), "archive", f"--output={home}/source.tar", OLD_COMMIT)
        except Failure as failure:
            raise Failure(f"{failure}\nRun `git fetch --unshallow`, or give --old") from None
        run("tar", "-xf", f"{home}/source.tar", "-C", str(source))
        command = ["cargo", "build", "--locked", "--bin=spool", f"--target-dir={source}/target"]
        lean = os.environ | {"CARGO_INCREMENTAL": "0", "CARGO_PROFILE_DEV_DEBUG": "0"}
        status = subprocess.run(command, cwd=source, env=lean, check=False).returncode
        require(status == 0, f"cannot build {OLD_COMMIT}; see above, or give --old")
        (source / "target/debug/spool").rename(binary)
        shutil.rmtree(source)
        (home / "source.tar").unlink()
    return binary


def directory_level(node: Node) -> int:
    """The version of its spool.identity."""
    return int.from_bytes((node.data / "spool.identity").read_bytes()[4:6], "big")


def has_logged(node: Node, words: str) -> bool:
    return words in node.log.read_text(errors="replace")


def contents(directory: Path) -> dict[Path, tuple[int, bytes]]:
    """The modification time and a digest of everything in it."""
    return {
        path: (path.stat().st_mtime_ns, hashlib.sha256(path.read_bytes()).digest() if path.is_file() else b"")
        for path in directory.rglob("*")
    }


@dataclass
class Upgrade:
    cluster: Cluster
    loads: Sequence[Load]
    old: Path
    new: Path

    def restart(self, node: Node, spool: Path, *overrides: str, end: Callable[[Node], None] = stop) -> None:
        how = "is killed, and starts" if end is kill else "restarts"
        say(" ".join([f"{node} {how} as the {'old' if spool is self.old else 'new'} release", *overrides]))
        end(node)
        node.spool, node.overrides = spool, list(overrides)
        node.start()
        recover(self.cluster, self.loads)

    def require_first_level(self) -> None:
        for node in self.cluster.nodes:
            expect(f"the level of the directory of {node}", directory_level(node), 1)
            require(not has_logged(node, RISEN), f"{node} has logged that the level rose")

    def upgrade_voters(self) -> None:
        """The broker that does not vote holds the level back, so each voter can go back too."""
        for node in self.cluster.voters:
            self.restart(node, self.new)
            self.require_first_level()
        node = self.cluster.controller()
        self.restart(node, self.old)
        self.restart(node, self.new, end=kill)
        self.require_first_level()

    def hold_level(self) -> None:
        """Every node is new, and one has the setting. Another goes back with what a crash leaves."""
        first, last = self.cluster.nodes[0], self.cluster.nodes[-1]
        self.restart(last, self.new, HOLD)
        # The level must also stay while the node that holds it is down.
        self.restart(last, self.new, HOLD, end=kill)
        self.require_first_level()
        self.restart(first, self.old, end=kill)
        self.restart(first, self.new)
        self.restart(last, self.old)
        self.require_first_level()

    def unrisen(self) -> str | None:
        for node in self.cluster.nodes:
            if directory_level(node) != 2:
                return f"the directory of {node} is at level {directory_level(node)}"
        is_logged = any(has_logged(node, RISEN) for node in self.cluster.nodes)
        return None if is_logged else f"no node has logged {RISEN!r}"

    def let_level_rise(self) -> None:
        self.restart(self.cluster.nodes[-1], self.new)
        self.cluster.wait(self.unrisen)
        say("the level has risen")

    def refuse_directory(self, node: Node) -> None:
        """Stops the node, and has the old release try its directory."""
        stop(node)
        before = contents(node.data)
        node.spool = self.old
        node.start()
        expect(f"the exit status of the old release on the directory of {node}", node.reap(), 1)
        reason = node.log_tail().splitlines()[-1]
        require(
            "spool.identity" in reason and "newer" in reason, f"the old release failed otherwise: {reason}"
        )
        changed = sorted({str(path) for path, _ in before.items() ^ contents(node.data).items()})
        require(not changed, f"the old release changed {', '.join(changed)}")
        say(f"the old release refuses the directory of {node}, and leaves it unchanged")

    def refuse_newcomer(self, newcomer: Node) -> None:
        self.cluster.configure(newcomer)
        newcomer.start()
        try:
            self.cluster.wait(
                lambda: None if has_logged(newcomer, TOO_OLD) else f"{newcomer} has not logged {TOO_OLD!r}"
            )
            # It goes on trying under another controller. A recovery requires that no node knows of a fifth.
            self.restart(self.cluster.controller(), self.new)
            require(not newcomer.is_ready(), f"{newcomer} became ready")
        finally:
            newcomer.kill()
        require(newcomer.id not in self.registered(), f"{newcomer} has registered")
        say("an empty node of the old release may not join")

    def registered(self) -> set[int]:
        """Unlike Metadata, this has the fenced brokers too."""
        command = [str(self.new), "cluster", "status", "--json", "--bootstrap-server", self.cluster.bootstrap]
        status = subprocess.run(command, capture_output=True, text=True, check=False)
        require(status.returncode == 0, f"`spool cluster status` failed: {status.stderr}")
        return {broker["id"] for broker in json.loads(status.stdout)["brokers"]}

    def problems(self) -> Iterator[str]:
        for load in self.loads:
            yield from load.problems()
        yield from harness.problems_on_disk(
            self.cluster, [topic for load in self.loads for topic in load.topics]
        )


def check(old: Path, new: Path, folder: Path) -> None:
    *hosts, spare = Network(subnet=1, count=NODES + 1).hosts
    cluster = Cluster(hosts, folder, old, SETTINGS)
    with harness.running(cluster, folder) as programs:
        loads: list[Load] = [Ledger(cluster, programs), Pipeline(cluster, programs)]
        for load in loads:
            load.start()
        recover(cluster, loads)
        upgrade = Upgrade(cluster, loads, old, new)
        upgrade.upgrade_voters()
        upgrade.hold_level()
        upgrade.let_level_rise()
        for node in cluster.nodes:
            upgrade.refuse_directory(node)
            node.spool = new
            node.start()
            recover(cluster, loads)
        upgrade.refuse_newcomer(Node(NODES + 1, spare, folder, old))
        for load in loads:
            load.finish()
        harness.require_none(upgrade.problems())
    print(*(load.summary() for load in loads), "the history is right, and the replicas agree", sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/upgrade-check.sh", description=__doc__)
    parser.add_argument(
        "--old", type=Path, metavar="BINARY", help=f"release 0.1.0 (default: build {OLD_COMMIT}, once)"
    )
    args = harness.parse_arguments(parser)
    if args.old and not args.old.is_file():
        parser.error(f"--old {args.old} is not there")
    old = args.old or build_old()
    if not is_private():
        tasks.prepare(*CLIENTS)
    go_private()
    with harness.scratch_folder("spool-upgrade-", args.dir, args.keep) as folder:
        say(f"starting {NODES} nodes of the old release, in {folder}")
        check(old.resolve(), args.spool, folder)


if __name__ == "__main__":
    run_main(main)
