"""What each client must be able to do. The rules of ledger.py are checked throughout.

A scenario that is a generator yields to have the brokers restarted in turn, once for each of RESTARTS.
Only `failover` goes on while one is down.
"""

import signal
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from checks import expect, require
from clients import Client
from group import Group
from transactions import transactions

RESTARTS = (signal.SIGTERM, signal.SIGKILL)
CLUSTER_NODES = 3
SERVER_ASSIGNORS = ("uniform", "range")


@dataclass(frozen=True)
class Scenario:
    name: str
    options: Mapping[str, str]
    play: Callable[[Group], Iterator[None] | None]


def basic(group: Group) -> Iterator[None]:
    group.create_topic(partitions=2)
    group.produce()
    group.check_stored()
    first = group.join("a")
    expect("the group's protocol", group.work().protocol, group.protocol)
    group.join("b")
    group.work()
    group.join("c")
    shares = group.work().assignment
    expect("the shares of three members", sorted(map(len, shares.values())), [0, 1, 1])

    # The spare takes over from one owner, and then the last member from the other.
    group.leave(first if shares[first] else group.members[1])
    group.work()
    group.leave(group.members[0])
    group.work()
    group.leave(*group.members)

    def resume(letter: str) -> None:
        group.check_stored()
        expect("the group's state", group.admin.describe(group.name).state, "Empty")
        # With records on both sides of the commit, a reset to either end cannot pass for resuming.
        group.produce()
        member = group.join(letter)
        group.catch_up()
        group.leave(member)

    resume("d")
    for letter, _ in zip("ef", RESTARTS, strict=True):
        yield
        resume(letter)


def assignor(group: Group) -> None:
    name = group.options["assignor"]
    group.create_topic(partitions=6)
    elders = group.form("bc")
    before = group.work().assignment
    with group.reports() as ledger:
        losses = ledger.losses.copy()

    # Its name sorts first, so an assignor that is not sticky moves the partitions of the others.
    group.join("a")
    after = group.work()
    expect("the group's protocol", after.protocol, group.protocol)
    expect("the group's assignor", after.assignor, name)
    shares = sorted(sorted(int(each.split(":")[1]) for each in share) for share in after.assignment.values())
    if name == "range":
        expect("the shares", shares, [[0, 1], [2, 3], [4, 5]])
    elif name == "roundrobin":
        expect("the shares", shares, [[0, 3], [1, 4], [2, 5]])
    else:
        for member in elders:
            require(after.assignment[member] < before[member], f"{before} became {after.assignment}")
    if name in ("cooperative-sticky", "uniform"):
        with group.reports() as ledger:
            expect("the partitions revoked", dict(ledger.losses - losses), dict.fromkeys(elders, 1))

    group.leave(elders[0])
    group.work()
    group.leave(*group.members)


def regex(group: Group) -> None:
    group.create_topic(partitions=2, suffix="-early")
    # If the group took this topic, it would never settle on the others.
    group.admin.create_topic(f"{group.name}-2", partitions=2)
    group.form("ab", pattern=f"{group.name}-[a-z]+$")
    group.work()
    group.create_topic(partitions=2, suffix="-late")
    expect("the group's protocol", group.work().protocol, group.protocol)
    group.leave(*group.members)


def static(group: Group) -> None:
    group.create_topic(partitions=4)
    members = dict(zip("ab", group.form("ab", instance="{letter}"), strict=True))
    shares = group.work().assignment
    # One of the two leads a classic group, and the leader's return is a case of its own.
    for letter, other in ("ab", "ba"):
        with group.undisturbed(members[other]):
            group.leave(members[letter])
            group.produce()
            group.join(letter, instance=letter)
            expect("the shares after a member's restart", group.work().assignment, shares)
    group.leave(*group.members)


def restart(group: Group) -> Iterator[None]:
    group.create_topic(partitions=4)
    # When its only broker goes, Java 4 by default forgets its metadata. A classic group's leader takes that for a
    # change of the topic, and asks for a rebalance itself, of Kafka too.
    members = group.form("ab", recovery="none")
    before = group.work()
    for _ in RESTARTS:
        with group.undisturbed(*members):
            yield
            group.check_stored()
            group.produce()
            group.catch_up()
        expect("the group after a restart", group.admin.describe(group.name), before)
    # The restored group must still be able to rebalance.
    group.leave(members[0])
    group.work()
    group.leave(members[1])


def migration(group: Group, assignor: str) -> None:
    def step(protocol: str) -> None:
        expect("the group's protocol", group.settle().protocol, protocol)
        group.wait_for_progress()

    group.create_topic(partitions=6)
    old = group.form("ab", assignor=assignor)
    group.work()
    with group.producing():
        new = []
        for letter, member in zip("cd", old, strict=True):
            new.append(group.join(letter, protocol="consumer"))
            step("consumer")
            group.leave(member)
            step("consumer")
        for letter, member, protocol in zip("ef", new, ("consumer", "classic"), strict=True):
            group.join(letter, assignor=assignor)
            step("consumer")
            group.leave(member)
            step(protocol)
    group.catch_up()
    group.check_stored()
    group.leave(*group.members)


def failover(group: Group) -> Iterator[None]:
    """Each node is killed in turn, and with it leaders, the group's coordinator and the active controller."""
    group.create_topic(partitions=CLUSTER_NODES)
    group.form("ab", failover="yes")
    group.work()
    with group.streaming():
        group.wait_for_progress()
        for _ in range(CLUSTER_NODES):
            yield
            group.wait_for_new_records()
        yield
    group.work()
    group.check_stored()
    group.leave(*group.members)


def scenarios_of(client: Client, is_cluster: bool) -> Iterator[Scenario]:
    for mode, options in client.modes.items():
        if is_cluster:
            yield Scenario(f"{mode}-failover", options, failover)
        yield Scenario(f"{mode}-basic", options, basic)
        if client.has_transactions:
            yield Scenario(f"{mode}-transactions", options, transactions)
        if not client.classic_assignors:
            continue
        for play in (regex, static, restart):
            yield Scenario(f"{mode}-{play.__name__}", options, play)
        for name in SERVER_ASSIGNORS if mode == "consumer" else client.classic_assignors:
            yield Scenario(f"{mode}-{name}", {**options, "assignor": name}, assignor)
    for name in client.migrating_assignors:
        yield Scenario(f"migration-{name}", {}, partial(migration, assignor=name))
