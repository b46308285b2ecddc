"""The broker's descriptions of topics and groups, to compare with what the clients report.

It asks on the wire, since a client library would answer from its caches, and is itself under test.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from checks import wait
from launcher import PATIENCE_SECONDS
from wire import Reader, Refusal, array, call, string, varint

T = TypeVar("T")

LIST_OFFSETS, METADATA, OFFSET_FETCH, FIND_COORDINATOR, DESCRIBE_GROUPS = 2, 3, 9, 10, 15
CREATE_TOPICS, CONSUMER_GROUP_DESCRIBE = 19, 69
GROUP_ID_NOT_FOUND = 69


@dataclass(frozen=True)
class Description:
    protocol: str
    state: str
    assignor: str
    member_ids: set[str]
    # The partitions of each client id.
    assignment: dict[str, set[str]]


@dataclass(frozen=True)
class Placement:
    leader: int
    replicas: list[int]
    isr: list[int]


def placements(port: int, *topics: str) -> dict[tuple[str, int], Placement]:
    """What one broker knows of the partitions of these topics, or of all."""
    reply = call(port, METADATA, 1, array(*map(string, topics)) if topics else struct.pack(">i", -1))
    for _ in reply.items():
        _id, _host, _port, _rack = reply.integer(4), reply.string(), reply.integer(4), reply.string()
    reply.take(4)  # The controller.
    found = {}
    for _ in reply.items():
        reply.check_error(f"the metadata of {topics}")
        topic, _is_internal = reply.string(), reply.integer(1)
        for _ in reply.items():
            reply.check_error(f"a partition of {topic}")
            number, leader = reply.integer(4), reply.integer(4)
            replicas, isr = (reply.array(lambda: reply.integer(4)) for _ in range(2))
            found[topic, number] = Placement(leader, replicas, isr)
    return found


def patiently(ask: Callable[[], T]) -> T:
    """A broker refuses questions until it has loaded the partition or the group."""
    answers: list[T] = []

    def obstacle() -> str | None:
        try:
            answers.append(ask())
        except Refusal as refusal:
            return f"the broker answers {refusal}"
        return None

    wait(obstacle)
    return answers[0]


def read_assignment(reader: Reader) -> set[str]:
    partitions: set[str] = set()
    for _ in reader.items():
        if reader.flexible:
            reader.take(16)  # The topic's id.
        topic = reader.string()
        partitions.update(f"{topic}:{reader.integer(4)}" for _ in reader.items())
        reader.skip_tags()
    reader.skip_tags()
    return partitions


class Admin:
    def __init__(self, ports: dict[int, int]) -> None:
        """Takes the port of each node. All must be running when it is asked."""
        self.ports = ports

    def wait_until_whole(self, *topics: str) -> None:
        """Waits until each broker knows that every replica is in sync, and that the preferred ones lead."""

        def ask() -> None:
            for port in self.ports.values():
                for partition, each in placements(port, *topics).items():
                    if each.leader != each.replicas[0] or set(each.isr) != set(self.ports):
                        raise Refusal(f"{each} for {partition}")

        patiently(ask)

    def create_topic(self, topic: str, partitions: int) -> None:
        wanted = string(topic) + struct.pack(">ih", partitions, len(self.ports)) + array() + array()
        body = array(wanted) + struct.pack(">i?", PATIENCE_SECONDS * 1000, False)
        reply = call(self.ports[1], CREATE_TOPICS, 2, body)
        reply.take(8)  # The throttle time and the count of topics.
        reply.check_error(f"creating {reply.string()}")
        self.wait_until_whole(topic)
        self.record_count(topic)

    def record_count(self, topic: str) -> int:
        def end(number: int, leader: int) -> int:
            latest = array(string(topic) + array(struct.pack(">iq", number, -1)))
            reply = call(self.ports[leader], LIST_OFFSETS, 1, struct.pack(">i", -1) + latest)
            reply.take(12 + len(string(topic)))  # The counts, the topic and the partition.
            reply.check_error(f"the end of {topic}:{number}")
            reply.take(8)  # The timestamp.
            return reply.integer(8)

        def ask() -> int:
            return sum(
                end(number, each.leader) for (_, number), each in placements(self.ports[1], topic).items()
            )

        return patiently(ask)

    def coordinator(self, group: str) -> int:
        """The port of the group's coordinator. The first such request is what creates the offsets topic."""
        reply = call(self.ports[1], FIND_COORDINATOR, 0, string(group))
        reply.check_error(f"the coordinator of {group}")
        return self.ports[reply.integer(4)]

    def committed(self, group: str) -> dict[str, int]:
        def ask() -> dict[str, int]:
            reply = call(self.coordinator(group), OFFSET_FETCH, 2, string(group) + struct.pack(">i", -1))
            offsets = {}
            for _ in reply.items():
                topic = reply.string()
                for _ in reply.items():
                    partition = f"{topic}:{reply.integer(4)}"
                    offsets[partition] = reply.integer(8)
                    reply.string()  # The commit's metadata.
                    reply.check_error(f"the offset of {partition}")
            reply.check_error(f"the offsets of {group}")
            return offsets

        return patiently(ask)

    def describe(self, group: str) -> Description:
        return patiently(lambda: self.describe_consumer_group(group) or self.describe_classic_group(group))

    def describe_consumer_group(self, group: str) -> Description | None:
        body = varint(2) + varint(len(group) + 1) + group.encode() + b"\0\0"
        reply = call(self.coordinator(group), CONSUMER_GROUP_DESCRIBE, 0, body, flexible=True)
        reply.take(5)  # The throttle time and the count of groups.
        if (code := reply.integer(2)) == GROUP_ID_NOT_FOUND:
            return None
        message, _group, state = reply.string(), reply.string(), reply.string()
        if code:
            raise Refusal(f"error {code} for describing {group}: {message}")
        reply.take(8)  # The epochs of the group and of its assignment.
        description = Description("consumer", state, reply.string(), set(), {})
        for _ in reply.items():
            member_id, _instance, _rack = reply.string(), reply.string(), reply.string()
            _epoch, client_id, _host = reply.integer(4), reply.string(), reply.string()
            _topics, _pattern = reply.array(reply.string), reply.string()
            assignment, _target = read_assignment(reply), read_assignment(reply)
            reply.skip_tags()
            description.member_ids.add(member_id)
            description.assignment[client_id] = assignment
        return description

    def describe_classic_group(self, group: str) -> Description:
        reply = call(self.coordinator(group), DESCRIBE_GROUPS, 0, array(string(group)))
        reply.take(4)  # The count of groups.
        reply.check_error(f"describing {group}")
        _group, state, _protocol_type, assignor = (reply.string() for _ in range(4))
        description = Description("classic", state, assignor, set(), {})
        for _ in reply.items():
            member_id, client_id, _host = reply.string(), reply.string(), reply.string()
            _subscription, assignment = reply.blob(), reply.blob()
            description.member_ids.add(member_id)
            # The first two bytes are a version.
            description.assignment[client_id] = read_assignment(Reader(assignment[2:]))
        return description
