"""The clients' side of the line protocol of ../matrix/program.py: one thread for each producer or member."""

import os
import sys
import threading
import traceback

OUTPUT = threading.Lock()


class Task:
    def __init__(self, name, options):
        self.bootstrap = sys.argv[1]
        self.name = name
        self.options = options
        self.leave = threading.Event()

    def say(self, *words):
        with OUTPUT:
            print(self.name, *words, flush=True)

    def say_partitions(self, event, partitions):
        self.say(event, *(f"{each.topic}:{each.partition}" for each in partitions))

    def say_record(self, topic, partition, offset, key, value):
        self.say("record", f"{topic}:{partition}", offset, key.decode(), value.decode())

    def say_committed(self, topic, partition, offset):
        self.say("committed", f"{topic}:{partition}", offset)

    def records(self):
        for number in range(int(self.options["from"]), int(self.options["to"])):
            yield f"key-{number % 50}".encode(), str(number).encode()

    def run(self, work):
        try:
            work(self)
        except Exception as error:  # noqa: BLE001 (whatever it is, the driver must hear of it)
            traceback.print_exc()
            self.say("failed", repr(error))
        else:
            self.say("done")


def serve(version, produce, consume):
    print(version, flush=True)
    members = {}
    for line in sys.stdin:
        command, name, *words = line.split()
        if command == "leave":
            members.pop(name).leave.set()
            continue
        task = Task(name, dict(word.split("=", 1) for word in words))
        if command == "join":
            members[name] = task
        threading.Thread(target=task.run, args=[{"produce": produce, "join": consume}[command]]).start()
    # The members of a failed scenario may still run, and would hold up an orderly exit.
    os._exit(0)
