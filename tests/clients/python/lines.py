"""The clients' side of the line protocol of ../matrix/program.py: one thread for each producer or member."""

import contextlib
import os
import queue
import sys
import threading
import traceback

OUTPUT = threading.Lock()


class Task:
    def __init__(self, name, options):
        self.bootstrap = sys.argv[1].split(",")
        self.name = name
        self.options = options
        self.leave = threading.Event()
        self.steps = queue.SimpleQueue()

    def say(self, *words):
        with OUTPUT:
            print(self.name, *words, flush=True)

    def say_partitions(self, event, partitions):
        self.say(event, *(f"{each.topic}:{each.partition}" for each in partitions))

    def say_record(self, topic, partition, offset, key, value):
        self.say("record", f"{topic}:{partition}", offset, key.decode(), value.decode())

    def say_committed(self, topic, partition, offset):
        self.say("committed", f"{topic}:{partition}", offset)

    def batches(self):
        """Asking for the next one says that the last one is acknowledged."""
        first = int(self.options["from"])
        while True:
            end = int(self.options.get("to") or first + int(self.options["batch"]))
            yield [(f"key-{number % 50}".encode(), str(number).encode()) for number in range(first, end)]
            self.say("acknowledged", end)
            if "to" in self.options or self.leave.wait(0.1):
                return
            first = end

    @contextlib.contextmanager
    def surviving(self, errors):
        """In a failover, goes on after the errors that the library leaves to its user."""
        try:
            yield
        except errors as error:
            if "failover" not in self.options:
                raise
            print(f"{self.name}: {error!r}", file=sys.stderr)

    def run(self, work):
        try:
            work(self)
        except Exception as error:  # noqa: BLE001 (whatever it is, the driver must hear of it)
            traceback.print_exc()
            self.say("failed", repr(error))
        else:
            self.say("done")


def serve(version, produce, consume, copy=None):
    print(version, flush=True)
    members = {}
    for line in sys.stdin:
        command, name, *words = line.split()
        if command == "leave":
            members.pop(name).leave.set()
            continue
        if command == "step":
            members[name].steps.put(words[0])
            continue
        task = Task(name, dict(word.split("=", 1) for word in words))
        members[name] = task
        work = {"produce": produce, "join": consume, "copy": copy}[command]
        threading.Thread(target=task.run, args=[work]).start()
    # The members of a failed scenario may still run, and would hold up an orderly exit.
    os._exit(0)
