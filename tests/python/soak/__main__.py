"""Faults under clients of every feature. Nothing may be lost, and what the nodes use has to come back down."""

import argparse
import logging
import os
import random
import re
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

from nodes import Node, eventually, members

from . import faults, protocols
from .topology import definitions
from .traffic import Traffic

# What the three nodes together may keep at rest, beyond what they had before the faults.
ALLOWANCES = {"memory_mib": 150, "disk_mib": 30, "descriptors": 10, "actors": 10}
REST_SECONDS = 60


def metric(node: Node, name: str) -> int:
    return int(re.search(rf"^lockstep_{name} (\d+)$", node.call("GET", "metrics").decode(), re.MULTILINE)[1])


def usage(node: Node) -> Counter[str]:
    return Counter(
        memory_mib=metric(node, "memory_used_bytes") >> 20,
        disk_mib=sum(file.stat().st_blocks * 512 for file in node.data_dir.rglob("*")) >> 20,
        descriptors=len(os.listdir(f"/proc/{node.process.pid}/fd")),
        actors=metric(node, "actors"),
    )


def report(when: str, nodes: list[Node]) -> Counter[str]:
    each = eventually("the nodes' usage", lambda: [usage(node) for node in nodes])
    print(when, *(f"{name} {[it[name] for it in each]}" for name in ALLOWANCES), sep="  ", flush=True)
    return sum(each, Counter())


def wait_for_rest(nodes: list[Node]) -> None:
    """Returns once nothing has fallen for longer than a node takes to give back memory and disk."""
    least, since = sum(map(usage, nodes), Counter()), time.monotonic()
    while time.monotonic() < since + REST_SECONDS:
        time.sleep(1)
        if least - (now := sum(map(usage, nodes), Counter())):
            least, since = least & now, time.monotonic()


def make_certificate(directory: Path) -> list[str]:
    """Gives the flags with which peers use it."""
    key, certificate = directory / "key.pem", directory / "certificate.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=soak"
    request += " -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    return ["--peer-tls", f"--tls-key={key}", f"--tls-cert={certificate}", f"--tls-ca={certificate}"]


def drain(node: Node, traffic: Traffic) -> None:
    """Takes away what the chores and the load have left too."""
    with suppress(TimeoutError):
        eventually("every confirmed message", lambda: not traffic.missing())
    assert not traffic.missing(), f"lost: {traffic.missing()}"
    for path in ["api/vhosts/passing", "api/queues/%2F/stream", "api/queues/%2F/load/contents"]:
        with suppress(OSError):
            node.call("DELETE", path)
    node.call("PUT", "api/vhosts/lone", {"replicas": 1})
    eventually("empty queues", lambda: node.get("api/overview")["queue_totals"]["messages"] == 0)
    eventually("the last move", lambda: not node.get("api/cluster")["moves"])


def soak(nodes: list[Node], minutes: float, seed: int) -> None:
    first, traffic, struck = nodes[0], Traffic(nodes), Counter[str]()
    eventually("the import", lambda: first.call("POST", "api/definitions", definitions(nodes)) is not None)
    eventually("the links", lambda: [link["state"] for link in first.get("api/links")] == ["running"] * 3)
    eventually("federation's binding", lambda: first.get("api/exchanges/far/events/bindings/source"))
    protocols.subscribe_mqtt(first)
    before = report("before", nodes)
    with traffic.running(traffic.receivers()):
        with traffic.running(traffic.senders()):
            began, reported = time.monotonic(), 0
            for kind in faults.strike(nodes, random.Random(seed)):
                struck[kind] += 1
                if (elapsed := (time.monotonic() - began) / 60) >= minutes:
                    break
                if elapsed >= reported + 1:
                    reported += 1
                    report(f"minute {reported}", nodes)
        drain(first, traffic)
    confirmed = [len(numbers) for numbers in traffic.confirmed.values()]
    print(f"faults {dict(struck)}  confirmed {sum(confirmed)}  {dict(traffic.chores)}")
    assert min(confirmed) > 0 and len(traffic.chores) == 2, "a feature was not in use"
    assert not traffic.doubled(), f"doubled: {traffic.doubled()}"
    offsets = traffic.stream_reader.offsets
    assert offsets == list(range(len(offsets))), "the stream's reader has missed or repeated an offset"
    assert not any(metric(node, "digest_mismatches_total") for node in nodes), "the replicas have differed"

    def excess() -> Counter[str]:
        return sum(map(usage, nodes), Counter()) - before - Counter(ALLOWANCES)

    try:
        eventually("the usage to come down", lambda: not excess())
        wait_for_rest(nodes)
        assert not excess(), "the usage has risen again"
    finally:
        report("after", nodes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--seed", type=int, default=1, help="chooses the faults")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.isolated:
        os.execvp("unshare", ["unshare", "--net", sys.executable, "-m", "soak", "--isolated", *sys.argv[1:]])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    warnings.simplefilter("ignore", DeprecationWarning)
    # The clients' libraries log each connection that a fault breaks.
    logging.disable()
    with tempfile.TemporaryDirectory() as directory:
        nodes, tls = members(Path(directory)), make_certificate(Path(directory))
        faults.label_connections(nodes)
        for node in nodes:
            node.command += tls
            node.start()
        try:
            soak(nodes, options.minutes, options.seed)
        finally:
            for node in nodes:
                node.kill()


main()
