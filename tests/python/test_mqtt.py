"""MQTT with Eclipse Paho, and by hand where a client library would refuse to misbehave."""

import json
import queue
import socket
import ssl
import subprocess
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

import pika
import pytest
import websocket
from paho.mqtt import client as paho
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions
from pika.adapters.blocking_connection import BlockingChannel

from nodes import BINARY, PATIENCE, Node, eventually, free_addresses, host_and_port, members, running
from services import certify


def properties(packet: int, **values: object) -> Properties:
    made = Properties(packet)
    for name, value in values.items():
        setattr(made, name, value)
    return made


class Device:
    """A client whose calls wait for their answers."""

    def __init__(self, name: str = "", version: int = paho.MQTTv5, transport: str = "tcp", **options: object) -> None:
        self.name = name or uuid.uuid4().hex
        self.paho = paho.Client(
            paho.CallbackAPIVersion.VERSION2,
            self.name,
            protocol=version,
            transport=transport,
            reconnect_on_failure=False,
            **options,
        )
        self.messages, self.answers, self.endings = queue.Queue(), queue.Queue(), queue.Queue()
        self.paho.on_message = lambda _client, _data, message: self.messages.put(message)
        self.paho.on_connect = lambda _client, _data, flags, reason, _more: self.answers.put((flags, reason))
        self.paho.on_subscribe = self.paho.on_unsubscribe = self.paho.on_publish = lambda *given: self.answers.put(
            given[3]
        )
        self.paho.on_disconnect = lambda *given: self.endings.put(given[3])
        self.paho.ws_set_options("/ws")

    def connect(self, address: str, lasts: int = 0) -> "Device":
        more = {"clean_start": not lasts, "properties": properties(PacketTypes.CONNECT, SessionExpiryInterval=lasts)}
        self.paho.loop_stop()
        self.paho.connect(*host_and_port(address), **(more if self.paho.protocol == paho.MQTTv5 else {}))
        self.paho.loop_start()
        flags, self.reason = self.answers.get(timeout=PATIENCE)
        self.was_present = flags.session_present
        return self

    def subscribe(self, pattern: str, qos: int = 1, **options: object) -> int:
        self.paho.subscribe(pattern, **({"options": SubscribeOptions(qos, **options)} if options else {"qos": qos}))
        return self.answers.get(timeout=PATIENCE)[0].value

    def publish(self, topic: str, body: str, qos: int = 1, **options: object) -> int:
        self.paho.publish(topic, body, qos, **options)
        return self.answers.get(timeout=PATIENCE).value

    def next(self) -> paho.MQTTMessage:
        return self.messages.get(timeout=PATIENCE)

    def bodies(self, count: int) -> list[str]:
        return [self.next().payload.decode() for _ in range(count)]

    def leave(self) -> None:
        self.paho.disconnect()
        self.paho.loop_stop()


Devices = Callable[..., Device]


@pytest.fixture
def device() -> Iterator[Devices]:
    made: list[Device] = []
    yield lambda *values, **options: made.append(Device(*values, **options)) or made[-1]
    for each in made:
        each.leave()


@pytest.fixture
def root() -> str:
    """The first level of a test's topics."""
    return uuid.uuid4().hex


def session_of(node: Node, client: Device) -> dict:
    return next((it for it in node.get("api/mqtt/sessions") if it["name"] == client.name), {})


def leader_first(cluster: list[Node]) -> list[Node]:
    cluster[0].call("PUT", "api/queues/%2F/any", {"durable": True})
    name = eventually("a leader", lambda: cluster[0].get("api/queues/%2F/any")["leader"])
    return sorted(cluster, key=lambda node: node.name != name)


@pytest.mark.parametrize(
    ("version", "transport"), [(paho.MQTTv31, "tcp"), (paho.MQTTv311, "websockets"), (paho.MQTTv5, "tcp")]
)
def test_each_version_passes_each_qos_between_nodes(
    cluster: list[Node], device: Devices, root: str, version: int, transport: str
) -> None:
    subscriber = device("", version, transport)
    subscriber.connect(cluster[0].mqtt if transport == "tcp" else cluster[0].web_mqtt)
    publisher = device("", version).connect(cluster[1].mqtt)
    assert subscriber.subscribe(f"{root}/+/state", 2) == 2
    for qos in range(3):
        publisher.publish(f"{root}/v1.0/other", "unwanted", qos)
        publisher.publish(f"{root}/v1.0/state", "x" * 100_000 * qos, qos)
    got = [subscriber.next() for _ in range(3)]
    assert [(it.topic, it.qos, len(it.payload)) for it in got] == [
        (f"{root}/v1.0/state", qos, 100_000 * qos) for qos in range(3)
    ]


def test_properties_reach_mqtt_whole_and_amqp_converted(
    cluster: list[Node], device: Devices, channel: BlockingChannel, declare: Callable, root: str
) -> None:
    client, name = device().connect(cluster[0].mqtt), declare()
    channel.queue_bind(name, "amq.topic", f"{root}.*")
    client.subscribe(f"{root}/#")
    pairs = [("b", "1"), ("CC", "2"), ("b", "3"), ("n" * 300, "4")]
    values = {"ContentType": "text/plain", "CorrelationData": b"\xff", "ResponseTopic": "re/a.b", "UserProperty": pairs}
    client.publish(f"{root}/a", "hello", properties=properties(PacketTypes.PUBLISH, **values))
    got = client.next().properties
    assert {key: getattr(got, key) for key in values} == values
    delivery, stored, body = channel.basic_get(name, auto_ack=True)
    assert (delivery.routing_key, stored.content_type, stored.delivery_mode) == (f"{root}.a", "text/plain", 2)
    assert (stored.headers["x-opt-reply-to-topic"], stored.headers["x-correlation-id"], body) == (
        "re.a/b",
        b"\xff",
        b"hello",
    )

    sent = pika.BasicProperties(correlation_id="c", headers={"n": 7}, delivery_mode=2)
    channel.basic_publish("amq.topic", f"{root}.b.c", b"back", sent)
    got = client.next()
    assert (got.topic, got.qos, got.properties.CorrelationData, got.properties.UserProperty) == (
        f"{root}/b/c",
        1,
        b"c",
        [("n", "7")],
    )


def test_retained_messages_match_wildcards_past_one_page_and_are_shown_and_cleared(
    cluster: list[Node], device: Devices, root: str
) -> None:
    publisher, count = device().connect(cluster[0].mqtt), 1500
    for number in range(count):
        publisher.paho.publish(f"{root}/{number}/state", str(number), 0, retain=True)
    publisher.paho.publish(f"{root}/0/state", "", 1, retain=True).wait_for_publish(PATIENCE)
    cluster[1].call("DELETE", f"api/mqtt/retained/%2F/{quote(f'{root}/1/state', safe='')}")
    subscriber = device().connect(cluster[2].mqtt)
    subscriber.subscribe(f"{root}/+/state")
    got = [subscriber.next() for _ in range(count - 2)]
    assert sorted(int(it.payload) for it in got) == list(range(2, count))
    assert all(it.retain for it in got)
    publisher.paho.publish(f"{root}/2/state", "live", 1, retain=True)
    live = subscriber.next()
    assert (live.payload, live.retain) == (b"live", False)
    assert sum(it["name"].startswith(root) for it in cluster[2].get("api/mqtt/retained")) == count - 2


def test_a_session_and_its_will_outlive_their_node(cluster: list[Node], device: Devices, root: str) -> None:
    leader, second, third = leader_first(cluster)
    subscriber, watcher = device(), device().connect(second.mqtt)
    subscriber.paho.will_set(f"{root}/gone", "bye", 1, retain=True)
    subscriber.connect(leader.mqtt, lasts=600).subscribe(f"{root}/work", 2)
    watcher.subscribe(f"{root}/gone")
    leader.kill()
    for number in range(20):
        assert watcher.publish(f"{root}/work", str(number), 2) == 0
    leader.start()
    assert watcher.bodies(1) == ["bye"]

    assert subscriber.connect(third.mqtt, lasts=600).was_present
    assert subscriber.bodies(20) == [str(number) for number in range(20)]
    subscriber.leave()
    leader.wait_until_ready()
    eventually("its end", lambda: session_of(second, subscriber)["connected"] is False)
    watcher.publish(f"{root}/gone", "no second will")
    assert watcher.bodies(1) == ["no second will"]
    watcher.subscribe(f"{root}/gone")
    assert watcher.bodies(1) == ["bye"]


def test_a_will_that_waits_behind_dead_letters_does_not_replace_what_its_client_says_on_its_return(
    cluster: list[Node], device: Devices, root: str
) -> None:
    old, watcher = device(), device().connect(cluster[0].mqtt)
    old.paho.will_set(root, "offline", 1, retain=True)
    old.connect(cluster[0].mqtt)
    watcher.subscribe(root)
    cluster[0].call("PUT", f"api/queues/%2F/{root}", {"durable": True})
    fill = [BINARY, "perf", "--uri", f"amqp://{cluster[0].amqp}", "-u", root, "-y", "0", "-c", "1000", "-C", "30000"]
    subprocess.run(fill, check=True, capture_output=True, timeout=PATIENCE)
    flood = {"max-length": 0, "dead-letter-exchange": "amq.fanout"}
    cluster[0].call("PUT", f"api/policies/%2F/{root}", {"pattern": f"^{root}$", "definition": flood})
    assert device(old.name).connect(cluster[1].mqtt).publish(root, "online", retain=True) == 0
    assert watcher.bodies(2) == ["offline", "online"]


def test_a_long_replay_of_retained_messages_survives_a_hang_up_after_the_suback_and_crowds_out_no_update(
    cluster: list[Node], device: Devices, root: str
) -> None:
    publisher, name, count = device().connect(cluster[0].mqtt), b"\x00\x20" + root.encode(), 5000
    for number in range(count - 1):
        publisher.paho.publish(f"{root}/{number}", "x", 1, retain=True)
    publisher.paho.publish(f"{root}/last", "x", 1, retain=True).wait_for_publish(PATIENCE)
    with socket.create_connection(host_and_port(cluster[0].mqtt), PATIENCE) as link, link.makefile("rb") as reader:
        link.sendall(b"\x10\x2c\x00\x04MQTT\x04\x00\x00\x00" + name)
        link.sendall(b"\x82\x27\x00\x01\x00\x22" + root.encode() + b"/+\x01")
        assert hear(reader)[0] == 0x20
        while (kind := hear(reader)[0]) != 0x90:
            assert kind == 0x33, "only retained messages may come before the SUBACK"
    assert len(device(root).connect(cluster[1].mqtt, lasts=60).bodies(count)) == count

    hasty = device().connect(cluster[0].mqtt)
    hasty.paho.subscribe(f"{root}/+", 1)
    hasty.paho.publish(f"{root}/0", "y", 0)
    assert sorted(hasty.bodies(count + 1)) == ["x"] * count + ["y"]


def test_a_second_connection_takes_over_at_another_node_with_what_was_unacked(
    cluster: list[Node], device: Devices, root: str
) -> None:
    first = device(manual_ack=True).connect(cluster[0].mqtt, lasts=600)
    first.subscribe(root)
    first.publish(root, "work")
    before = first.next()
    second = device(first.name).connect(cluster[1].mqtt, lasts=600)
    assert first.endings.get(timeout=PATIENCE).value == 0x8E
    again = second.next()
    assert (again.mid, again.dup, again.payload) == (before.mid, True, b"work")

    assert session_of(cluster[2], first)["subscriptions"] == [{"filter": root, "qos": 1}]
    subprocess.run(
        [BINARY, "mqtt", "delete-session", first.name], env={"LOCKSTEP_URL": f"http://{cluster[2].http}"}, check=True
    )
    second.endings.get(timeout=PATIENCE)
    assert not second.connect(cluster[1].mqtt, lasts=1).was_present
    second.leave()
    eventually("its expiry", lambda: not session_of(cluster[2], first))


def test_a_shared_subscription_gives_each_message_to_one_member_and_ends_with_the_last(
    cluster: list[Node], device: Devices, root: str
) -> None:
    shared, inbox = f"$share/workers/{root}/#", queue.Queue()
    members = [device(manual_ack=not place).connect(node.mqtt) for place, node in enumerate(cluster)]
    assert [member.subscribe(shared, 2) for member in members] == [1, 1, 1]
    members[1].messages = members[2].messages = inbox
    for number in range(30):
        members[1].publish(f"{root}/job", str(number))
    members[0].next()
    members[0].leave()
    assert sorted(map(int, members[1].bodies(30))) == list(range(30))
    for member in members[1:]:
        member.leave()
    eventually("the queue's end", lambda: all(root not in it["name"] for it in cluster[0].get("api/queues")))


def test_topic_permissions_go_by_the_client_id_and_a_session_is_only_its_users(
    cluster: list[Node], device: Devices, root: str
) -> None:
    node, own = cluster[0], r"^devices\.{client_id}\."
    node.call("PUT", f"api/vhosts/{root}", {})
    for user in (root, f"{root}-other"):
        node.call("PUT", f"api/users/{user}", {"password": "secret", "tags": ""})
        rights = {"configure": "^mqtt-" if user == root else "", "write": ".*", "read": ".*"}
        node.call("PUT", f"api/permissions/{root}/{user}", rights)
        node.call("PUT", f"api/topic-permissions/{root}/{user}", {"exchange": "amq.topic", "write": own, "read": own})

    def log_in(name: str, user: str = root, password: str = "secret", will: str = "") -> Device:
        client = device(name)
        client.paho.username_pw_set(f"{root}:{user}", password)
        if will:
            client.paho.will_set(will)
        return client.connect(node.mqtt, lasts=60)

    lamp = log_in("lamp")
    assert [lamp.subscribe(it) for it in ("devices/lamp/#", "devices/door/#", "#")] == [1, 0x87, 0x87]
    assert [lamp.publish(it, "on") for it in ("devices/door/set", "devices/lamp/set")] == [0x87, 0]
    assert lamp.next().topic == "devices/lamp/set"
    assert log_in("+").subscribe("devices/+/#") == 0x87
    refused = [log_in("lamp", password="wrong"), log_in("lamp", f"{root}-other"), log_in("lamp", will="devices/door/x")]
    assert [it.reason.value for it in refused] == [0x86, 0x87, 0x87]
    assert lamp.publish("devices/lamp/set", "still here") == 0
    node.call("DELETE", f"api/vhosts/{root}")


def test_a_backup_holds_retained_messages_and_a_sessions_backlog(
    cluster: list[Node], device: Devices, root: str, tmp_path: Path
) -> None:
    away = device().connect(cluster[0].mqtt, lasts=600)
    publisher = device().connect(cluster[0].mqtt)
    publisher.publish(f"{root}/state", "kept", retain=True)
    away.subscribe(f"{root}/state")
    assert away.bodies(1) == ["kept"]
    away.subscribe(f"{root}/work")
    away.leave()
    publisher.publish(f"{root}/work", "waiting")

    def backup(*flags: str) -> dict | list:
        command = [BINARY, "backup", tmp_path / "all", "--json", *flags]
        return json.loads(subprocess.check_output(command, env={"LOCKSTEP_URL": f"http://{cluster[0].http}"}))

    assert backup()["messages"] == backup("--verify")["messages"], "both count the retained messages"
    assert {it["kind"] for it in backup("--list") if it["name"] == "amq.topic"} == {"exchange"}
    with running(tmp_path, "") as [node]:
        subprocess.run([BINARY, "restore", tmp_path / "all"], env={"LOCKSTEP_URL": f"http://{node.http}"}, check=True)
        node.kill()
        node.start()
        node.wait_until_ready()
        back = device(away.name).connect(node.mqtt, lasts=600)
        assert (back.was_present, back.bodies(1)) == (True, ["waiting"])
        device().connect(node.mqtt).publish(f"{root}/work", "new")
        assert back.bodies(1) == ["new"], "the retained message is not published again"
        back.subscribe(f"{root}/state")
        assert back.bodies(1) == ["kept"]


CONNECT = b"\x10\x0d\x00\x04MQTT\x05\x02\x00\x00\x00\x00\x00"


@pytest.mark.parametrize(
    ("packet", "reason"),
    [
        (b"\x30\xff\xff\xff\x7f", 0x95),
        (b"\x30\xff\xff\xff\xff\x7f", 0x81),
        (b"\x36\x06\x00\x01t\x00\x01\x00", 0x81),
        (b"\x30\x04\x00\x01\xff\x00", 0x81),
        (b"\x30\x04\x00\x01#\x00", 0x90),
        (b"\x30\x06\x00\x00\x03\x23\x00\x01", 0x82),
        (b"\x30\x07\x00\x01t\x03\x23\x01\x00", 0x94),
        (b"\x82\x03\x00\x01\x00", 0x81),
        (CONNECT, 0x82),
    ],
)
def test_a_bad_packet_ends_its_connection_with_the_reason(cluster: list[Node], packet: bytes, reason: int) -> None:
    with socket.create_connection(host_and_port(cluster[0].mqtt), PATIENCE) as connection:
        connection.sendall(CONNECT + packet)
        reader = connection.makefile("rb")
        first, length = reader.read(2)
        assert (first, reader.read(length)[1]) == (0x20, 0)
        assert reader.read(3)[::2] == bytes([0xE0, reason])


def hear(reader: BinaryIO) -> tuple[int, bytes]:
    """A short packet's first byte and its fields."""
    first, length = reader.read(2)
    return first, reader.read(length)


def test_a_delivery_at_qos_2_is_finished_although_its_message_expires_and_its_subscription_ends(
    cluster: list[Node], device: Devices, root: str
) -> None:
    name, publisher = b"\x00\x20" + root.encode(), device().connect(cluster[0].mqtt)
    connect = b"\x10\x2c\x00\x04MQTT\x04\x00\x00\x00" + name
    with socket.create_connection(host_and_port(cluster[0].mqtt), PATIENCE) as first, first.makefile("rb") as reader:
        first.sendall(connect + b"\x82\x25\x00\x01" + name + b"\x02")
        assert [hear(reader)[0], hear(reader)[0]] == [0x20, 0x90]
        brief = properties(PacketTypes.PUBLISH, MessageExpiryInterval=2)
        publisher.publish(root, "begun", 2, properties=brief)
        publisher.publish(f"{root}/clock", "x", retain=True, properties=brief)
        _, sent = hear(reader)
        first.sendall(b"\xa2\x24\x00\x02" + name)
        assert hear(reader)[0] == 0xB0
    eventually("the expiry", lambda: all(root not in it["name"] for it in cluster[0].get("api/mqtt/retained")))
    with socket.create_connection(host_and_port(cluster[1].mqtt), PATIENCE) as second, second.makefile("rb") as reader:
        second.sendall(connect)
        assert [hear(reader), hear(reader)] == [(0x20, b"\x01\x00"), (0x3C, sent)]


def test_an_offline_backlog_drops_only_qos_0_and_its_queue_is_not_for_anybody_to_take_up(
    cluster: list[Node], device: Devices, root: str
) -> None:
    node, away, publisher = cluster[0], device(), device().connect(cluster[0].mqtt)
    queue_name = f"mqtt-subscription-{away.name}qos1"
    node.call("PUT", f"api/queues/%2F/{queue_name}", {"durable": True})
    node.call("POST", f"api/bindings/%2F/e/amq.topic/q/{queue_name}", {"routing_key": root})
    for _ in range(1100):
        publisher.paho.publish(root, "reading", 0)
    publisher.paho.publish(root, "alarm", 1).wait_for_publish(PATIENCE)

    node.call("PUT", f"api/users/{root}", {"password": "secret", "tags": ""})
    node.call("PUT", f"api/permissions/%2F/{root}", {"configure": "", "write": "", "read": ".*"})
    stranger = device(away.name)
    stranger.paho.username_pw_set(root, "secret")
    assert stranger.connect(node.mqtt, lasts=1).reason.value == 0x87
    assert away.connect(node.mqtt, lasts=1).bodies(1001) == ["reading"] * 1000 + ["alarm"]


def test_a_node_without_a_replica_relays_a_session_with_its_will(
    cluster: list[Node], device: Devices, root: str
) -> None:
    cluster[0].call("PUT", f"api/vhosts/{root}", {"replicas": 1})
    clients = [device(transport="websockets") for _ in cluster]
    for client, node in zip(clients, cluster, strict=True):
        client.paho.username_pw_set(f"{root}:guest", "guest")
        client.paho.will_set("gone", node.name, 1)
        assert client.connect(node.web_mqtt).subscribe("gone") == 1
    for client in clients[1:]:
        client.paho.disconnect(ReasonCode(PacketTypes.DISCONNECT, identifier=4))
    assert sorted(clients[0].bodies(2)) == ["n2", "n3"]
    cluster[0].call("DELETE", f"api/vhosts/{root}")


def test_each_listener_has_a_twin_with_tls_where_a_certificate_is_a_login(device: Devices, tmp_path: Path) -> None:
    certify(tmp_path)
    ca, certificate, key = (str(tmp_path / name) for name in ("ca.pem", "server.pem", "server.key"))
    addresses = dict(zip(["mqtt", "web_mqtt", "stomp", "web_stomp"], free_addresses(4), strict=True))
    config = f'tls_ca = "{ca}"\ntls_cert = "{certificate}"\ntls_key = "{key}"\n'
    with ExitStack() as taken:
        # The node's other ports are chosen while these four are held.
        for address in addresses.values():
            taken.enter_context(socket.create_server(host_and_port(address)))
        [node] = members(tmp_path, 1)
    (tmp_path / "tls.toml").write_text(config + "".join(f'{it}_tls_addr = "{at}"\n' for it, at in addresses.items()))
    node.command += ["--config", str(tmp_path / "tls.toml")]
    node.start()
    try:
        node.wait_until_ready()
        node.call("PUT", "api/users/server", {"password_hash": "", "tags": ""})
        node.call("PUT", "api/permissions/%2F/server", {"configure": ".*", "write": ".*", "read": ".*"})
        context = ssl.create_default_context(cafile=ca)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        context.load_cert_chain(certificate, key)
        for name, transport in [("mqtt", "tcp"), ("web_mqtt", "websockets")]:
            client = device(transport=transport)
            client.paho.tls_set_context(context)
            client.connect(addresses[name].replace("127.0.0.1", "localhost"))
            assert session_of(node, client)["user"] == "server"

        def secured(name: str) -> ssl.SSLSocket:
            plain = socket.create_connection(host_and_port(addresses[name]), PATIENCE)
            return context.wrap_socket(plain, server_hostname="localhost")

        with secured("stomp") as direct, secured("web_stomp") as under:
            direct.sendall(b"CONNECT\n\n\0")
            link = websocket.create_connection(f"ws://{addresses['web_stomp']}/ws", socket=under)
            link.send("CONNECT\n\n\0")
            assert (direct.recv(9), link.recv()[:9]) == (b"CONNECTED", "CONNECTED")
            listed = {(it["protocol"], it["user"], it["ssl"]) for it in node.get("api/connections")}
        assert listed == {(it, "server", True) for it in ["MQTT 5.0", "Web MQTT 5.0", "STOMP 1.0", "Web STOMP 1.0"]}
    finally:
        node.kill()
