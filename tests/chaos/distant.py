"""An idempotent producer that acts as if the brokers were far away: five batches leave before it reads a reply.

On a bridge, a real client hears that its first batch was refused before a partition can open for its second.
"""

import contextlib
import itertools
import random
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence

from checks import require
from wire import Refusal, array, string, varint

from . import probe
from .loads import REQUEST_TIMEOUT_MS
from .probe import CLIENT_PORT, UNANSWERED, int32

PRODUCE, INIT_PRODUCER_ID = 0, 22
IN_FLIGHT = 5
LONGEST_GAP_SECONDS, BACKOFF_SECONDS, PAUSE_SECONDS = 0.004, 0.02, 0.5


def crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def batch(producer_id: int, sequence: int) -> bytes:
    """Of one record, with an empty value, whose key is the sequence number."""
    key, now = str(sequence).encode(), int(time.time() * 1000)
    record = bytes(3) + varint(2 * len(key)) + key + bytes(2)
    header = struct.pack(">hiqqqhii", 0, 0, now, now, producer_id, 0, sequence, 1)
    covered = header + varint(2 * len(record)) + record
    return struct.pack(">qiibI", 0, 9 + len(covered), -1, 2, crc32c(covered)) + covered


def new_producer_id(address: str) -> int:
    reply = probe.call(address, INIT_PRODUCER_ID, 1, struct.pack(">hi", -1, -1))
    reply.integer(4)
    reply.check_error("a producer id")
    return reply.integer(8)


def pipeline(address: str, topic: str, batches: Sequence[bytes]) -> list[int | None]:
    """The offset of each batch, or None if it was refused."""
    offsets = []
    with socket.create_connection((address, CLIENT_PORT), REQUEST_TIMEOUT_MS / 1000) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for each in batches:
            data = array(string(topic) + array(int32(0) + int32(len(each)) + each))
            connection.sendall(
                probe.request(PRODUCE, 3, struct.pack(">hhi", -1, -1, REQUEST_TIMEOUT_MS) + data)
            )
            time.sleep(random.uniform(0, LONGEST_GAP_SECONDS))
        with connection.makefile("rb") as replies:
            for _ in batches:
                reply = probe.read_reply(replies, f"{address} hung up on a Produce request")
                _topics, _name, _partitions, _number = (
                    reply.items(),
                    reply.string(),
                    reply.items(),
                    reply.integer(4),
                )
                error, offset = reply.integer(2), reply.integer(8)
                offsets.append(None if error else offset)
    return offsets


class DistantProducer:
    """Does what the command `create` of tasks.py does, on a thread of the driver. It retries every error."""

    def __init__(
        self, addresses: Sequence[str], name: str, records: int, listener: Callable[[str, list[str]], None]
    ) -> None:
        self.addresses = addresses
        self.name = name
        self.records = records
        self.listener = listener
        self.leaving = threading.Event()
        self.is_done = False
        self.thread = threading.Thread(target=self.run, daemon=True)
        self.thread.start()

    def run(self) -> None:
        producer_id = None
        while producer_id is None:
            time.sleep(BACKOFF_SECONDS)
            with contextlib.suppress(*UNANSWERED):
                producer_id = new_producer_id(random.choice(self.addresses))
        for count in itertools.count():
            if self.leaving.wait(PAUSE_SECONDS):
                break
            topic = f"{self.name}-{count}"
            self.listener("began", [topic])
            self.fill(topic, [batch(producer_id, sequence) for sequence in range(self.records)])
            self.listener("filled", [topic])
            self.listener("released", [topic])
        self.is_done = True

    def leader(self, topic: str) -> str:
        """The leader's address. The Metadata request makes the topic."""
        placement = probe.view(random.choice(self.addresses), create=topic).partitions.get(f"{topic}:0")
        if not placement or placement.leader < 0:
            raise Refusal(f"{topic} has no leader")
        return self.addresses[placement.leader - 1]

    def fill(self, topic: str, batches: Sequence[bytes]) -> None:
        delivered = 0
        while delivered < len(batches):
            first, offsets = delivered, []
            with contextlib.suppress(*UNANSWERED):
                offsets = pipeline(self.leader(topic), topic, batches[first : first + IN_FLIGHT])
            # As in librdkafka, a batch that is acknowledged stands for those before it.
            while offsets and offsets[-1] is None:
                offsets.pop()
            for number, offset in enumerate(offsets, first):
                place = -1 if offset is None else offset
                self.listener("acked", [f"{topic}:0", str(place), str(number), self.name, str(number)])
            delivered += len(offsets)
            if not offsets:
                time.sleep(BACKOFF_SECONDS)

    def require_well(self) -> None:
        require(self.thread.is_alive() or self.is_done, f"{self.name} has failed; see above")

    def leave(self) -> None:
        self.leaving.set()

    def unfinished(self) -> str | None:
        self.require_well()
        return None if self.is_done else f"{self.name} has not finished"
