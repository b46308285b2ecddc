"""Just enough of Kafka's wire format for the driver's own few requests."""

import io
import socket
import struct
from collections.abc import Callable
from typing import TypeVar

from launcher import PATIENCE_SECONDS

T = TypeVar("T")


class Refusal(Exception):
    """The broker answered with an error code."""


def string(text: str) -> bytes:
    return struct.pack(">h", len(text)) + text.encode()


def array(*items: bytes) -> bytes:
    return struct.pack(">i", len(items)) + b"".join(items)


def varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


class Reader:
    def __init__(self, data: bytes, flexible: bool = False) -> None:
        self.take = io.BytesIO(data).read
        self.flexible = flexible

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "big", signed=True)

    def varint(self) -> int:
        byte = self.take(1)[0]
        return byte if byte < 0x80 else byte & 0x7F | self.varint() << 7

    def length(self, size: int) -> int:
        """Null is read as empty."""
        return max(0, self.varint() - 1 if self.flexible else self.integer(size))

    def string(self) -> str:
        return self.take(self.length(2)).decode()

    def blob(self) -> bytes:
        return self.take(self.length(4))

    def array(self, item: Callable[[], T]) -> list[T]:
        return [item() for _ in self.items()]

    def items(self) -> range:
        return range(self.length(4))

    def skip_tags(self) -> None:
        for _ in range(self.varint() if self.flexible else 0):
            self.varint()
            self.take(self.varint())

    def check_error(self, what: str) -> None:
        if code := self.integer(2):
            raise Refusal(f"error {code} for {what}")


def call(port: int, key: int, version: int, body: bytes, flexible: bool = False) -> Reader:
    """Sends one request on a connection of its own, so that nothing is remembered across a restart."""
    request = struct.pack(">hhi", key, version, 0) + string("matrix") + (b"\0" if flexible else b"") + body
    with socket.create_connection(("127.0.0.1", port), PATIENCE_SECONDS) as connection:
        connection.sendall(struct.pack(">i", len(request)) + request)
        with connection.makefile("rb") as replies:
            data = replies.read(int.from_bytes(replies.read(4), "big"))
    if not data:
        raise ConnectionError(f"the broker hung up on request {key} at version {version}")
    reply = Reader(data[4:], flexible)
    reply.skip_tags()
    return reply
