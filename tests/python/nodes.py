"""Three real nodes on the loopback interface."""

import base64
import json
import os
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

BINARY = os.environ.get("LOCKSTEP_BIN", str(Path(__file__).parents[2] / "target/debug/lockstep"))
PATIENCE = 60

T = TypeVar("T")


def eventually(what: str, find: Callable[[], T]) -> T:
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        with suppress(OSError):
            if found := find():
                return found
        time.sleep(0.02)
    raise TimeoutError(f"gave up waiting for {what}")


def free_addresses(count: int) -> list[str]:
    """Below the range from which the system picks, so that a port is still free when its node restarts."""
    found: list[str] = []
    with ExitStack() as sockets:
        for port in range(10_000 + os.getpid() % 50 * 100, 16_000):
            with suppress(OSError):
                sockets.enter_context(socket.create_server(("127.0.0.1", port)))
                found.append(f"127.0.0.1:{port}")
            if len(found) == count:
                break
    return found


def host_and_port(address: str) -> tuple[str, int]:
    host, port = address.split(":")
    return host, int(port)


class Node:
    """It has not been started."""

    def __init__(self, name: str, directory: Path, addresses: list[str], peers: dict[str, str]) -> None:
        amqp, http, self.stream, self.mqtt, self.web_mqtt, self.stomp, self.web_stomp = addresses
        self.name, self.http, self.url = name, http, f"amqp://guest:guest@{amqp}"
        self.amqp, self.log_file = amqp, None
        self.peer_address, self.data_dir = peers[name], directory / name
        self.command = [BINARY, "serve", "--node", name, "--data-dir", str(self.data_dir), "--amqp-addr", amqp]
        self.command += [
            "--http-addr",
            http,
            "--stream-addr",
            self.stream,
            "--peers",
            ",".join(map("=".join, peers.items())),
        ]
        self.command += ["--mqtt-addr", self.mqtt, "--web-mqtt-addr", self.web_mqtt, "--stomp-addr", self.stomp]
        self.command += ["--web-stomp-addr", self.web_stomp, "--web-origin", "https://shop.example"]
        self.group: int | None = None

    def start(self) -> None:
        environment = {"LOCKSTEP_CLUSTER_SECRET": "a secret for tests", "LOCKSTEP_LOG": "error"}
        self.process = subprocess.Popen(
            self.command, env=environment, stdout=subprocess.DEVNULL, stderr=self.log_file, group=self.group
        )

    def log(self) -> str:
        return Path(self.log_file.name).read_text()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def call(self, method: str, path: str, body: object = None, login: str = "") -> bytes:
        headers = {"Authorization": login or "Basic " + base64.b64encode(b"guest:guest").decode()}
        data = None if body is None else json.dumps(body).encode()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(urllib.request.Request(f"http://{self.http}/{path}", data, headers, method=method)) as answer:
            return answer.read()

    def get(self, path: str) -> dict:
        return json.loads(self.call("GET", path))

    def wait_until_ready(self) -> None:
        eventually("readiness", lambda: self.get("api/alarms")["ready"])


def members(directory: Path, count: int = 3) -> list[Node]:
    names, addresses = ["n1", "n2", "n3"][:count], free_addresses(8 * count)
    peers = {name: addresses.pop() for name in names}
    return [Node(name, directory, [addresses.pop() for _ in range(7)], peers) for name in names]


@contextmanager
def running(directory: Path, config: str, count: int = 1) -> Iterator[list[Node]]:
    """Nodes with this configuration file, which keep their logs."""
    (path := directory / "lockstep.toml").write_text(config)
    with ExitStack() as stack:
        for node in (nodes := members(directory, count)):
            node.command += ["--config", str(path), "--log", "info"]
            node.log_file = stack.enter_context((directory / f"{node.name}.log").open("a"))
            node.start()
            stack.callback(node.kill)
        for node in nodes:
            node.wait_until_ready()
        yield nodes
