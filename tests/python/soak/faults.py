"""Kills, pauses and partitions. The last need root, and a network namespace whose firewall may be changed."""

import itertools
import random
import signal
import subprocess
import time
from collections.abc import Iterator

from nodes import Node, eventually

# On both sides of an election's timeout, and of a node's.
SECONDS = [0.2, 1, 2, 4, 8]


def firewall(script: str) -> None:
    subprocess.run(["nft", script], check=True)


def label_connections(nodes: list[Node]) -> None:
    """Each node runs in a group of its own, by which the firewall marks the connections that it dials."""
    firewall("add table ip soak; add chain ip soak dialled { type filter hook output priority 0; }")
    firewall("add chain ip soak lost { type filter hook input priority 0; }")
    for number, node in enumerate(nodes):
        node.group = 60_001 + number
    for dialler, called in itertools.permutations(nodes, 2):
        port, mark = called.peer_address.partition(":")[2], dialler.group + called.group
        firewall(f"add rule ip soak dialled meta skgid {dialler.group} tcp dport {port} ct mark set {mark}")


def partition(pairs: list[tuple[Node, Node]], seconds: float) -> None:
    for left, right in pairs:
        firewall(f"add rule ip soak lost ct mark {left.group + right.group} drop")
    time.sleep(seconds)
    firewall("flush chain ip soak lost")


def strike(nodes: list[Node], dice: random.Random) -> Iterator[str]:
    """One fault at a time, each aimed at the leader or at any node. The first node lives, so that a leak adds up."""
    while True:
        leader = eventually("a leader", lambda: nodes[0].get("api/queues/%2F/plain")["leader"])
        node = dice.choice([dice.choice(nodes), next(node for node in nodes if node.name == leader)])
        kind = dice.choice(["pause", "isolate", "bridge"] + ([] if node is nodes[0] else ["kill", "kill"]))
        seconds, (left, right) = dice.choice(SECONDS), (other for other in nodes if other is not node)
        assert all(node.process.poll() is None for node in nodes), "a node has died by itself"
        if kind == "kill":
            node.kill()
            time.sleep(seconds)
            node.start()
        elif kind == "pause":
            node.process.send_signal(signal.SIGSTOP)
            time.sleep(seconds)
            node.process.send_signal(signal.SIGCONT)
        else:
            partition([(left, right)] if kind == "bridge" else [(node, left), (node, right)], seconds)
        for node in nodes:
            node.wait_until_ready()
        time.sleep(dice.uniform(0, 2))
        yield kind
