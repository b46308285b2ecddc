#!/usr/bin/env python3
"""Puts known faults back into spool, one at a time, and requires that the simulation catches each.

It copies the source to target/mutations, makes every replacement there behind a switch that the variable
SPOOL_MUTATION turns, and builds that once. It fails if a replacement no longer applies, if the seeds fail with no
mutation, or if a mutation survives them.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
COPY = ROOT / "target" / "mutations"

SWITCH = """
macro_rules! log_unless {
    ($is_on:expr, $level:ident, $($rest:tt)*) => { if !$is_on { tracing::$level!($($rest)*) } };
}

fn is_mutated(name: &str) -> bool {
    static CHOSEN: std::sync::OnceLock<String> = std::sync::OnceLock::new();
    CHOSEN.get_or_init(|| std::env::var("SPOOL_MUTATION").unwrap_or_default()) == name
}

"""


@dataclass(frozen=True)
class Mutation:
    """`old` occurs once in the production code, line breaks aside. In `new`, OLD stands for it, and ON for the switch."""

    name: str
    old: str
    new: str


def unless(name: str, condition: str) -> Mutation:
    """Makes a condition false."""
    return Mutation(name, condition, "(!ON && (OLD))")


def always(name: str, condition: str) -> Mutation:
    """Makes a condition true."""
    return Mutation(name, condition, "(ON || (OLD))")


def before(name: str, statement: str, code: str) -> Mutation:
    """Runs `code` ahead of a statement."""
    return Mutation(name, statement, f"if ON {{ {code} }} OLD")


def instead(name: str, expression: str, other: str) -> Mutation:
    return Mutation(name, expression, f"(if ON {{ {other} }} else {{ OLD }})")


def silent(name: str, call: str) -> Mutation:
    """Drops a line of the log. `call` is the start of the macro's call."""
    return Mutation(name, call, re.sub(r"tracing::(\w+)!\(", r"log_unless!(ON, \1, ", call))


# Entries of one name are one mutation.
MUTATIONS = [
    # A replica proves its log before it counts.
    unless(
        "stale-replica-keeps-deleted-records",
        "self.has_missed_tombstones( leader, high_watermark, log_start )",
    ),
    instead(
        "missing-first-segment-moves-the-start",
        "summary.base_offset < first && !past.is_replicated",
        "summary.base_offset < first",
    ),
    unless("missing-first-segment-moves-the-start", "past.is_replicated && is_start_known"),
    unless(
        "older-folder-goes-unnoticed",
        "committed.is_some() || has_lost_its_end || (is_suspect && past.is_replicated)",
    ),
    instead("follower-truncates-committed-records", "self.committed().filter(is_disputed)", "None"),
    before(
        "controller-ignores-a-followers-report", "let Some((committed, follower)) = claims.max()", "return;"
    ),
    before(
        "controller-elects-the-worst-log",
        "let trusted = if self.has_any_of(&state.eligible)",
        "return Ok(*self.logs.last().unwrap());",
    ),
    Mutation(
        "diverged-logs-need-no-command",
        "Err(_) if change.allows_unclean =>",
        "Err(cause) if change.allows_unclean || (ON && cause == OutageCause::Diverged) =>",
    ),
    always("power-cut-needs-a-command", "!self.has_any_of(&state.doubtful)"),
    silent("damage-is-not-logged", 'tracing::error!(target: "spool::changes", "{error}"));'),
    unless("damaged-leader-keeps-the-lead", "self.is_damaged(self.state.leader)"),
    before(
        "damage-is-not-repaired",
        "let mut source = None; for hole in &segment.holes",
        "return Err(Failure::Outdated);",
    ),
    before(
        "damaged-copy-goes-before-its-repair",
        "match self.fill_holes(segment, peers) {",
        "self.plan.remove(segment);",
    ),
    Mutation(
        "damaged-copy-goes-before-its-repair",
        "impl RepairPlan {",
        "OLD pub fn remove(&self, it: &SegmentToRepair) { let _ = files::remove(&self.dir, it.offsets().start); }",
    ),
    before(
        "damaged-replicas-do-not-repair-each-other",
        "others.sort_by_key(|other| (image.is_damaged(id, *other),",
        "others.retain(|other| !image.is_damaged(id, *other));",
    ),
    before(
        "damage-blocks-the-whole-log",
        "let segment = &self.segments[index]; let hole =",
        "if let Some(hole) = self.segments.iter().flat_map(|it| &it.holes).next() {"
        " return Err(Obstacle::Failed(hole.error(&self.dir, 0))); }",
    ),
    Mutation(
        "follower-copies-damage",
        """if !batch::crc_matches(&header, bytes) { return Err(Malformed("a batch's CRC does not match")); } headers""",
        "if ON {} else OLD",
    ),
    unless("no-scrub", "broker.settings.scrub_bytes_per_second > 0"),
    Mutation(
        "wiped-sole-replica-starts-empty",
        "match self.short.get(&change.id) {",
        "OLD _ if ON && is_sole => {}",
    ),
    before(
        "outage-is-not-in-the-status",
        "let mut outages = Vec::new(); for topic in image.topics()",
        "return Vec::new();",
    ),
    silent(
        "outage-is-not-logged", 'tracing::error!(target: "spool::changes", "partition {topic}-{} is offline'
    ),
    before("loss-is-not-recorded", "self.tails.retain(|earlier| earlier.offset < offset);", "return;"),
    before("groups-are-not-rewound", "let mut as_of = self.after_loss.unwrap_or(-1);", "return None;"),
    before("accepted-loss-voids-no-claims", "self.reset = Some(reset);", "return;"),
    instead("checkpoint-has-one-copy", "bytes.repeat(copies)", "bytes.repeat(1)"),
    always("copy-loses-the-ends-of-epochs", "end >= leader.compacted_before"),
    # A producer's first batch.
    unless("second-batch-is-taken-on-a-new-topic", "!may_have_written"),
    unless("transaction-begins-above-sequence-0", "batch.produce_version >= EPOCH_FOR_EACH_TRANSACTION_FROM"),
    unless("replica-forgets-a-refusal", "self.by_id.get(&batch.producer_id).is_none_or(is_first)"),
    unless("connection-forgets-a-refusal", "call.refusals.is_overtaken_by(place)"),
    # A cluster knows itself.
    unless("founding-has-no-identity", "is_of_another_founding(envelope, cx)"),
    instead(
        "upgrade-gives-no-identity",
        "vec![Record::LevelRaised { level }, Record::Founded(founding)]",
        "vec![Record::LevelRaised { level }]",
    ),
    before(
        "broker-splices-another-metadata-log",
        "match self.divergence.check(message, snapshot,",
        "return true;",
    ),
    Mutation(
        "broker-splices-another-metadata-log", "let is_elected_by_others =", "if ON { return true; } OLD"
    ),
    unless("restored-controllers-answer-counts", "!quorum.trusts(sender.raft_id)"),
    Mutation(
        "unknown-folder-is-deleted",
        "None if image.was_deleted(topic_id) =>",
        "None if ON || image.was_deleted(topic_id) =>",
    ),
    always("restored-node-dials-stored-addresses", "image.voters().filter_map(address_of).any(is_named)"),
    instead(
        "restored-node-passes-addresses-on",
        "parts.addresses.confirmed(voter)",
        "voter.address.as_ref().map(Address::host_and_port)",
    ),
    Mutation(
        "restored-nodes-never-run",
        "!broker.fenced && self.is_unconfirmed(broker)",
        "(ON && !self.unheard.is_empty() || OLD)",
    ),
    always("restored-node-does-not-say-why-it-waits", "withheld.is_empty()"),
    instead("zookeeper-cluster-starts-as-single-nodes", "signs.first()", "signs.first().filter(|_| false)"),
    before(
        "lone-broker-does-not-say-so",
        'warnings.push(format!( "{zookeeper}: this broker stands alone',
        "return Ok(());",
    ),
    before("unmounted-disk-starts-empty", "let Some(point) = mounts.absent_under(path)", "return Ok(());"),
    silent("founding-is-not-logged", 'tracing::info!( "founding a new, empty cluster'),
    before(
        "only-the-directory-is-locked", 'self.lock(&file, ", perhaps on another host")?;', "return Ok(());"
    ),
    # An acknowledgement goes ahead of its sync.
    instead("leader-acknowledges-before-its-sync", "offset.unwrap_or(i64::MAX)", "i64::MAX"),
    unless("leader-acknowledges-before-its-sync", "needs_sync && ack.next_offset > synced"),
    always("follower-fetches-before-its-sync", "self.syncs.commit_limit().is_none()"),
    before(
        "metadata-is-acknowledged-before-its-sync",
        "let append = |frame: &Vec<u8>|",
        "let _ = events.send(Event::Written(number));"
        " if frames.iter().all(|frame| self.disk.with_room(|| file.append(frame)).is_ok()) { continue; }",
    ),
    unless(
        "acks-1-is-not-synced-within-a-second",
        "settings.syncs && !std::mem::replace(&mut self.is_in_round, true)",
    ),
    # Replication and transactions.
    before(
        "follower-truncates-to-its-high-watermark",
        "self.following.restart(&self.state,",
        "let (end, state) = (self.state.replication.high_watermark(), &mut self.state);"
        " if state.replication.followed().is_some() && !state.truncation.is_pending() && self.appends.is_idle()"
        " && (state.log.start_offset() + 1..state.log.end_offset()).contains(&end)"
        " { state.truncation.want(super::rules::Step::Truncate(end)); }",
    ),
    always("leader-acknowledges-before-the-isr", "next_offset <= self.high_watermark"),
    always(
        "transactional-write-is-not-verified",
        "entry.held.is_empty() && entry.open.is_some_and(|(epoch, _)| epoch == producer.epoch)",
    ),
    before(
        "markers-go-before-the-decision-is-committed",
        "last.markers.append(&mut effects.markers);",
        "effects.markers.drain(..).for_each(|markers| cx.emit(Event::WriteMarkers(self.key, markers)));",
    ),
]


def production_sources() -> dict[Path, str]:
    paths = (
        path
        for path in sorted((ROOT / "src").rglob("*.rs"))
        if ROOT / "src" / "simulation" not in path.parents
    )
    return {path.relative_to(ROOT): path.read_text() for path in paths}


def mutate(sources: dict[Path, str]) -> list[str]:
    """Makes every replacement, and returns a complaint for each that does not apply."""
    complaints = []
    for mutation in MUTATIONS:
        pattern = re.compile(r"\s*".join(map(re.escape, mutation.old.split())))
        places = [(path, found) for path, text in sources.items() for found in pattern.finditer(text)]
        if len(places) != 1:
            complaints.append(f"{mutation.name}: {len(places)} places have `{mutation.old}`")
            continue
        path, found = places[0]
        new = re.sub(r"\bON\b", f'crate::is_mutated("{mutation.name}")', mutation.new).replace(
            "OLD", found[0]
        )
        sources[path] = sources[path][: found.start()] + new + sources[path][found.end() :]
    library = Path("src/lib.rs")
    sources[library] = "#![allow(warnings)]\n" + re.sub(
        r"^(?=(pub )?mod )", lambda _: SWITCH, sources[library], count=1, flags=re.MULTILINE
    )
    return complaints


def write_copy(sources: dict[Path, str]) -> None:
    """Leaves the files alone that have not changed, so that a second build is incremental."""
    listed = subprocess.check_output(
        ["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=ROOT, text=True
    )
    paths = {Path(name) for name in listed.split("\0") if (ROOT / name).is_file()}
    for stale in [path for path in COPY.rglob("*") if path.is_file() and path.relative_to(COPY) not in paths]:
        stale.unlink()
    for path in paths:
        content = sources[path].encode() if path in sources else (ROOT / path).read_bytes()
        if not (COPY / path).exists() or (COPY / path).read_bytes() != content:
            (COPY / path).parent.mkdir(parents=True, exist_ok=True)
            (COPY / path).write_bytes(content)


def build() -> Path:
    """Returns the program with the library's tests."""
    command = ["cargo", "test", "--locked", "--profile", "simulation", "--lib", "--no-run"]
    command += ["--target-dir", str(ROOT / "target"), "--message-format", "json-render-diagnostics"]
    built = subprocess.run(command, cwd=COPY, stdout=subprocess.PIPE, text=True, check=False)
    programs = [message.get("executable") for message in map(json.loads, built.stdout.splitlines())]
    if built.returncode != 0:
        sys.exit("the mutated source does not compile")
    return Path(next(program for program in programs if program))


def first_failure(program: Path, name: str, seeds: str) -> tuple[int, str] | None:
    """The lowest seed that fails under the mutation, and why."""
    variables = os.environ | {"SPOOL_MUTATION": name, "SPOOL_SEEDS": seeds, "SPOOL_FIRST_FAILURE": "1"}
    command = [str(program), "--exact", "simulation::holds", "--nocapture"]
    variables.pop("RUST_BACKTRACE", None)
    ran = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    failures = [(int(seed), why) for seed, why in re.findall(r"seed (\d+) fails: (.*)", ran.stdout)]
    if not failures and (ran.returncode != 0 or "1 passed" not in ran.stdout):
        sys.exit(
            f"the simulation ended with status {ran.returncode} under {name!r}:\n{ran.stdout}{ran.stderr}"
        )
    return min(failures, default=None)


def main() -> None:
    names = list(dict.fromkeys(mutation.name for mutation in MUTATIONS))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MUTATION", help="only these")
    parser.add_argument("--check", action="store_true", help="only check that every replacement applies")
    parser.add_argument(
        "--seeds", type=int, default=3000, help="how many a mutation may survive (default: 3000)"
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"there is no mutation {', '.join(sorted(unknown))}; there are {', '.join(names)}")

    sources = production_sources()
    if complaints := mutate(sources):
        sys.exit("\n".join([*complaints, "adapt these entries of scripts/mutations.py to the code"]))
    if options.check:
        print(f"all {len(names)} mutations apply")
        return
    write_copy(sources)
    program = build()

    survivors = []
    for name in options.names or names:
        failure = first_failure(program, name, f"0..{options.seeds}")
        if failure is None:
            survivors.append(name)
            print(f"{name:<44} SURVIVES {options.seeds} seeds", flush=True)
            continue
        seed, why = failure
        if first_failure(program, "", f"{seed}..{seed + 1}"):
            sys.exit(f"seed {seed} fails without any mutation")
        print(f"{name:<44} seed {seed:<5} {why.partition('broke ')[2] or why}"[:200], flush=True)
    if survivors:
        sys.exit(f"these mutations survive: {', '.join(survivors)}")
    print(f"all {len(options.names or names)} mutations were caught")


if __name__ == "__main__":
    main()
