"""Runs each deployment file's own command line, environment and probes, with a network namespace for each container."""

import os
import re
import shlex
import signal
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from string import Template

import pytest
import yaml

from nodes import BINARY, PATIENCE, eventually

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="namespaces need root")

FILES = Path(__file__).parents[2] / "examples/deploy"
SECRET, PASSWORD = "a secret of thirty-two characters", "correct horse"


class Network:
    """Hosts on one bridge, which is in a namespace of its own, so that nothing on this machine is touched."""

    def __init__(self, directory: Path, stack: ExitStack) -> None:
        self.directory, self.stack, self.hosts = directory, stack, dict[str, int]()
        self.switch = self.hold_namespaces()
        self.shell(self.switch, "ip link add bridge type bridge; ip link set bridge up")

    def hold_namespaces(self) -> int:
        holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-c", "echo; read _"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.stack.enter_context(holder).stdout.readline()
        return holder.pid

    def shell(self, holder: int, script: str) -> None:
        subprocess.run([*entering(holder), "sh", "-ec", script], check=True)

    def add(self, name: str, user: int) -> None:
        """The host has the binary in /usr/local/bin, and an empty volume at /var/lib/lockstep."""
        holder = self.hosts[name] = self.hold_namespaces()
        number, names = len(self.hosts), self.directory / "hosts"
        with names.open("a") as file:
            file.write(f"10.0.0.{number} {name}\n")
        self.shell(self.switch, f"ip link add port{number} master bridge up type veth peer eth0 netns {holder}")
        self.shell(
            holder,
            f"""ip link set lo up; ip link set eth0 up; ip address add 10.0.0.{number}/24 dev eth0
            mount --bind {names} /etc/hosts
            mount -t tmpfs none /var/lib; install -d -o {user} /var/lib/lockstep
            mount -t tmpfs none /usr/local/bin; touch /usr/local/bin/lockstep
            mount --bind {BINARY} /usr/local/bin/lockstep""",
        )

    def start(self, name: str, user: int, command: list[str], environment: dict[str, str]) -> subprocess.Popen:
        as_user = ["--setuid", str(user), "--setgid", str(user)]
        environment = {"PATH": "/usr/local/bin:/usr/bin", **environment}
        process = self.stack.enter_context(
            subprocess.Popen([*entering(self.hosts[name]), *as_user, *command], env=environment)
        )
        self.stack.callback(process.kill)
        return process

    def ask(self, origin: str, url: str, *arguments: str) -> str:
        """Returns what a command prints on that host, or nothing if it fails."""
        command = [*entering(self.hosts[origin]), BINARY, *arguments, "--url", url]
        done = subprocess.run(command, env={"LOCKSTEP_PASSWORD": PASSWORD}, capture_output=True, text=True)
        return done.stdout if done.returncode == 0 else ""

    def probe(self, origin: str, url: str) -> bool:
        command = [*entering(self.hosts[origin]), "curl", "--noproxy", "*", "-sf", url]
        return subprocess.run(command, capture_output=True).returncode == 0

    def pass_a_message(self, first: str, second: str) -> None:
        there, here = f"http://admin@{first}:15672", f"http://admin@{second}:15672"
        eventually("a queue", lambda: self.ask(second, there, "queues", "declare", "q"))
        assert self.ask(second, there, "publish", "q", "hello")
        assert eventually("the message", lambda: self.ask(first, here, "consume", "q")) == "hello\n"


def entering(holder: int) -> list[str]:
    return ["/usr/bin/nsenter", "--target", str(holder), "--net", "--mount"]


@pytest.fixture
def network(tmp_path: Path) -> Iterator[Network]:
    (tmp_path / "hosts").write_text("127.0.0.1 localhost\n")
    with ExitStack() as stack:
        yield Network(tmp_path, stack)


def run_image(network: Network, name: str, arguments: list[str], environment: dict[str, str]) -> subprocess.Popen:
    image = dict(re.findall(r"^([A-Z]+) (.*)$", (FILES / "Dockerfile").read_text(), re.MULTILINE))
    own, user = dict(pair.split("=") for pair in image["ENV"].split()), int(image["USER"])
    if name not in network.hosts:
        network.add(name, user)
    command = yaml.safe_load(image["ENTRYPOINT"]) + (arguments or yaml.safe_load(image["CMD"]))
    return network.start(name, user, command, own | environment)


def test_compose_starts_three_nodes(network: Network) -> None:
    given = {"LOCKSTEP_CLUSTER_SECRET": SECRET, "LOCKSTEP_ADMIN_PASSWORD": PASSWORD}
    text = re.sub(r"\$\{(\w+):\?.*}", lambda found: given[found[1]], (FILES / "compose.yaml").read_text())
    for name, service in yaml.safe_load(text)["services"].items():
        run_image(network, name, service["command"], service["environment"])
    network.pass_a_message("n1", "n3")


def test_the_stateful_set_starts_grows_and_restarts_a_pod(network: Network) -> None:
    *_, stateful_set = yaml.safe_load_all((FILES / "kubernetes.yaml").read_text())
    [container], service = stateful_set["spec"]["template"]["spec"]["containers"], stateful_set["spec"]["serviceName"]
    secrets = {"cluster-secret": SECRET, "admin-password": PASSWORD}
    hosts = [f"{stateful_set['metadata']['name']}-{ordinal}.{service}" for ordinal in range(4)]

    def start(host: str) -> subprocess.Popen:
        environment: dict[str, str] = {}
        for variable in container["env"]:
            match variable:
                case {"valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}:
                    value = host.partition(".")[0]
                case {"valueFrom": {"secretKeyRef": {"key": key}}}:
                    value = secrets[key]
                case _:
                    value = re.sub(r"\$\((\w+)\)", lambda found: environment[found[1]], variable["value"])
            environment[variable["name"]] = value
        return run_image(network, host, [], environment)

    def passes(host: str, probe: str) -> bool:
        return network.probe(hosts[0], "http://{}:{port}{path}".format(host, **container[probe]["httpGet"]))

    first = start(hosts[0])
    eventually("a start without a majority", lambda: passes(hosts[0], "startupProbe"))
    assert passes(hosts[0], "livenessProbe")
    assert not passes(hosts[0], "readinessProbe")
    for host in hosts[1:]:
        start(host)
    eventually("readiness", lambda: all(passes(host, "readinessProbe") for host in hosts))
    first.terminate()
    assert first.wait(PATIENCE) == 0
    start(hosts[0])
    eventually("readiness again", lambda: passes(hosts[0], "readinessProbe"))
    network.pass_a_message(hosts[0], hosts[3])


def test_the_systemd_unit_starts_reloads_and_stops(network: Network) -> None:
    unit = dict(re.findall(r"^(\w+)=(.*)$", (FILES / "lockstep.service").read_text(), re.MULTILINE))
    user, credentials = 61_184, "/var/lib/credentials"
    config = f'peer_addr = "host:7672"\nadmin_user = "admin"\nadmin_password_file = "{credentials}/admin"'
    network.add("host", user)
    network.shell(
        network.hosts["host"],
        f"""mkdir {credentials} /var/lib/etc; echo '{SECRET}' >{credentials}/{unit["LoadCredential"].partition(":")[0]}
        echo '{PASSWORD}' >{credentials}/admin; echo '{config}' >/var/lib/etc/lockstep.toml""",
    )
    command = Template(unit["ExecStart"]).substitute(CREDENTIALS_DIRECTORY=credentials)
    environment = dict([unit["Environment"].replace("%S", "/var/lib").split("=")])
    node = network.start("host", user, shlex.split(command.replace("/etc/lockstep", "/var/lib/etc")), environment)
    url = "http://admin@127.0.0.1:15672"
    eventually("a queue", lambda: network.ask("host", url, "queues", "declare", "q"))
    subprocess.run(shlex.split(Template(unit["ExecReload"]).substitute(MAINPID=node.pid)), check=True)
    assert network.ask("host", url, "publish", "q", "hello")
    node.send_signal(signal.SIGTERM)
    assert node.wait(PATIENCE) == 0
