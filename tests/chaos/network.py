"""A private network: a bridge for the clients, and a namespace for each node, where nftables cuts links.

The program first runs itself again in new network and process namespaces. Nothing is named or mounted, so
however it ends, the kernel ends its children and removes the links and rules with them.
"""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass

from checks import require
from launcher import Failure

# Holds the network namespace that the program was started in.
OUTSIDE = "SPOOL_OUTER_NETWORK"
TABLE = """\
table ip chaos {{
    chain input {{
        type filter hook input priority 0;
        {rules}
    }}
}}
"""


class NotPermitted(Failure):
    """This machine does not let us make namespaces, links or rules."""


@dataclass(frozen=True)
class Host:
    address: str
    # Runs the command that follows on this host, in the same process.
    enter: tuple[str, ...] = ()


def run(*command: str, given: str = "") -> None:
    done = subprocess.run(command, input=given, capture_output=True, text=True, check=False)
    require(done.returncode == 0, f"`{' '.join(command)}` failed: {done.stderr.strip()}")


def is_private() -> bool:
    own = os.readlink("/proc/self/ns/net")
    return os.getpid() == 1 and os.environ.get(OUTSIDE, own) != own


def go_private() -> None:
    """Returns only in the new namespaces, where the program has started over."""
    if is_private():
        run("ip", "link", "set", "lo", "up")
        # The first process of a namespace gets only the signals that it handles.
        for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(each, signal.default_int_handler)
        return
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    if missing := [tool for tool in ("unshare", "nsenter", "setpriv", "ip", "nft") if not shutil.which(tool)]:
        raise NotPermitted(f"found no {', '.join(missing)}; install util-linux, iproute2 and nftables")
    unshare = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    unshare += ["--map-root-user"] if os.geteuid() else []
    trial = "ip link add name br0 type bridge && ip link add name one type veth peer name two && nft -f -"
    try:
        run(*unshare, "sh", "-c", trial, given=TABLE.format(rules="tcp dport 1 reject with tcp reset"))
    except Failure as failure:
        raise NotPermitted(f"network namespaces or nftables are not permitted here: {failure}") from None
    os.environ[OUTSIDE] = os.readlink("/proc/self/ns/net")
    sys.exit(supervise(["setpriv", "--pdeathsig=KILL", *unshare, sys.executable, *sys.orig_argv[1:]]))


def supervise(command: list[str]) -> int:
    """`unshare` ignores SIGTERM, so signals go to its whole group, and the program there cleans up."""
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, lambda *_: os.killpg(child.pid, signal.SIGINT))
    return child.wait()


def loopback(subnet: int, count: int) -> list[Host]:
    return [Host(f"127.0.{subnet}.{number}") for number in range(1, count + 1)]


class Network:
    def __init__(self, subnet: int, count: int) -> None:
        require(is_private(), "a network may be built only in a namespace of our own")
        bridge = f"bridge{subnet}"
        self.clients = Host(f"10.0.{subnet}.254")
        run("ip", "link", "add", "name", bridge, "up", "type", "bridge")
        run("ip", "address", "add", f"{self.clients.address}/24", "dev", bridge)
        self.holders: list[subprocess.Popen[bytes]] = []
        self.hosts = [self.add_host(bridge, f"10.0.{subnet}.{number}") for number in range(1, count + 1)]
        self.rules: dict[Host, list[str]] = {}

    def add_host(self, bridge: str, address: str) -> Host:
        # The namespace lives as long as this process, which outlasts the node's restarts.
        command = ["unshare", "--net", "sh", "-c", "echo && exec cat"]
        holder = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        require(bool(holder.stdout and holder.stdout.readline()), "cannot make a network namespace")
        self.holders.append(holder)
        host = Host(address, ("nsenter", f"--net=/proc/{holder.pid}/ns/net"))
        link = f"link add name v{address} master {bridge} up type veth peer name eth0 netns {holder.pid}"
        run("ip", *link.split())
        setup = f"link set lo up\naddress add {address}/24 dev eth0\nlink set eth0 up\n"
        run(*host.enter, "ip", "-batch", "-", given=setup)
        return host

    def block(self, source: Host, target: Host, match: str = "", verdict: str = "drop") -> None:
        """Packets are lost on arrival, so that their sender learns nothing, as on a real network."""
        self.rules.setdefault(target, []).append(f"ip saddr {source.address} {match} {verdict}")
        self.install(target)

    def cut(self, one: Host, others: Iterable[Host]) -> None:
        for other in others:
            self.block(one, other)
            self.block(other, one)

    def block_calls(self, source: Host, target: Host, ports: Iterable[int], verdict: str = "drop") -> None:
        """Only the connections that `source` makes to these ports of `target`."""
        numbers = ", ".join(map(str, ports))
        self.block(source, target, f"tcp dport {{ {numbers} }}", verdict)
        self.block(target, source, f"tcp sport {{ {numbers} }}")

    def heal(self) -> None:
        for host in list(self.rules):
            del self.rules[host]
            self.install(host)

    def install(self, host: Host) -> None:
        rules = "\n".join(self.rules.get(host, []))
        run(*host.enter, "nft", "-f", "-", given="flush ruleset\n" + TABLE.format(rules=rules))
