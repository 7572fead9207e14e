"""What a broker says of itself: its identity, its events, the firehose and the log; and the exchanges that choose."""

from collections import Counter
from collections.abc import Iterator

import pika
import pytest
import stomp
from pika.adapters.blocking_connection import BlockingChannel
from pika.exceptions import ChannelClosedByBroker

from nodes import PATIENCE, Node, eventually, host_and_port, running


@pytest.fixture(scope="module")
def nodes(tmp_path_factory: pytest.TempPathFactory) -> Iterator[list[Node]]:
    with running(tmp_path_factory.mktemp("observing"), 'product_name = "RabbitMQ"', 3) as nodes:
        yield nodes


def open_channel(node: Node) -> BlockingChannel:
    channel = pika.BlockingConnection(pika.URLParameters(node.url)).channel()
    channel.confirm_delivery()
    return channel


def bound(channel: BlockingChannel, exchange: str, key: str = "") -> str:
    queue = channel.queue_declare("", exclusive=True).method.queue
    channel.queue_bind(queue, exchange, key)
    return queue


def read_until(channel: BlockingChannel, queue: str, keys: set[str]) -> list[tuple[str, dict, bytes]]:
    """Reads until a message has come with each of the routing keys."""
    found = []
    for method, properties, body in channel.consume(queue, auto_ack=True, inactivity_timeout=PATIENCE):
        assert method, f"none has come for {keys}"
        found.append((method.routing_key, properties.headers, body))
        if not (keys := keys - {method.routing_key}):
            break
    channel.cancel()
    return found


def test_the_handshake_gives_rabbitmqs_version_beside_our_own(nodes: list[Node]) -> None:
    with open_channel(nodes[1]).connection as connection:
        properties, overview = connection._impl.server_properties, nodes[1].get("api/overview")
    assert [properties[it] for it in ("product", "version", "node")] == ["RabbitMQ", "4.2.5", "n2"]
    assert [properties["lockstep_version"], properties["cluster_name"]] == [
        overview["product_version"],
        overview["cluster_name"],
    ]


def test_each_event_of_the_cluster_comes_once_and_only_to_a_user_who_may_monitor(nodes: list[Node]) -> None:
    listener = open_channel(nodes[0])
    queue = bound(listener, "amq.rabbitmq.event", "#")
    nodes[1].call("PUT", "api/users/ann", {"password": "a secret", "tags": "management"})
    nodes[1].call("PUT", "api/permissions/%2F/ann", {"configure": ".*", "write": ".*", "read": ".*"})
    nodes[2].call("PUT", "api/policies/%2F/p", {"pattern": "^none$", "definition": {"max-length": 1}})
    with pika.BlockingConnection(pika.URLParameters(f"amqp://ann:a%20secret@{nodes[2].amqp}")) as connection:
        channel = connection.channel()
        channel.queue_declare("jobs", durable=True)
        channel.basic_cancel(channel.basic_consume("jobs", print))
        with pytest.raises(ChannelClosedByBroker, match="needs the tag 'monitoring'"):
            channel.queue_bind("jobs", "amq.rabbitmq.event", "#")
    expected = {
        "user.created": {"name": "ann", "user_who_performed_action": "guest"},
        "permission.created": {"user": "ann", "vhost": "/", "read": ".*"},
        "policy.set": {"name": "p", "definition": {"max-length": 1}},
        "user.authentication.success": {"name": "ann"},
        "connection.created": {"user": "ann", "node": "n3", "protocol": "{0,9,1}"},
        "channel.created": {"user": "ann", "number": 1},
        "queue.created": {"name": "jobs", "durable": True, "user_who_performed_action": "ann"},
        "consumer.deleted": {"queue": "jobs"},
        "connection.closed": {"user": "ann"},
    }
    events = read_until(listener, queue, set(expected))
    for key, headers in expected.items():
        assert sum(key == found and headers.items() <= given.items() for found, given, _ in events) == 1, key
    assert "a secret" not in str(events)
    listener.connection.close()


def test_the_event_of_a_connection_names_its_protocol(nodes: list[Node]) -> None:
    listener = open_channel(nodes[0])
    queue = bound(listener, "amq.rabbitmq.event", "connection.created")
    # A node makes events only once it has applied the binding. The API catches up before it answers.
    assert any(
        it["destination"] == queue for it in nodes[1].get("api/exchanges/%2F/amq.rabbitmq.event/bindings/source")
    )
    client = stomp.Connection12([host_and_port(nodes[1].stomp)], vhost="/")
    client.connect("guest", "guest", wait=True)
    events = listener.consume(queue, auto_ack=True, inactivity_timeout=PATIENCE)
    assert next(it.headers for _, it, _ in events if it.headers["node"] == "n2")["protocol"] == "STOMP"
    client.disconnect()
    listener.connection.close()


def test_the_firehose_copies_publishes_and_deliveries_while_it_is_on(nodes: list[Node]) -> None:
    listener, channel = open_channel(nodes[0]), open_channel(nodes[1])
    traces, queue = bound(listener, "amq.rabbitmq.trace", "#"), bound(channel, "amq.direct", "key")
    channel.basic_publish("amq.direct", "key", b"before")
    channel.basic_get(queue, auto_ack=True)
    nodes[2].call("PUT", "api/vhosts/%2F", {"tracing": True})
    assert nodes[0].get("api/vhosts/%2F")["tracing"]
    channel.basic_publish("amq.direct", "key", b"during", pika.BasicProperties(headers={"h": 1}, delivery_mode=2))
    channel.basic_get(queue, auto_ack=True)
    copies = read_until(listener, traces, {f"deliver.{queue}"})
    assert [(key, body) for key, _, body in copies] == [
        ("publish.amq.direct", b"during"),
        (f"deliver.{queue}", b"during"),
    ]
    shown = {"exchange_name": "amq.direct", "routing_keys": ["key"], "node": "n2", "user": "guest", "channel": 1}
    assert (shown | {"properties": {"headers": {"h": 1}, "delivery_mode": 2}}).items() <= copies[0][1].items()
    nodes[2].call("PUT", "api/vhosts/%2F", {"tracing": False})
    for it in listener, channel:
        it.connection.close()


@pytest.mark.parametrize("kind", ["x-random", "x-local-random", "x-modulus-hash"])
def test_an_exchange_that_chooses_gives_each_message_to_one_queue(nodes: list[Node], kind: str) -> None:
    channel = open_channel(nodes[1])
    channel.exchange_declare(kind, kind)
    queues = [bound(channel, kind) for _ in range(2)]
    for key in [*range(40)] * 2:
        channel.basic_publish(kind, str(key), b"")
    keys = [
        Counter(it[0].routing_key for it in iter(lambda q=q: channel.basic_get(q, True), (None, None, None)))
        for q in queues
    ]
    assert sum(keys, Counter()) == Counter({str(key): 2 for key in range(40)}) and all(keys)
    assert (not keys[0].keys() & keys[1].keys()) == (kind == "x-modulus-hash")
    channel.connection.close()


def test_the_log_says_who_did_what_from_where(nodes: list[Node]) -> None:
    node = nodes[0]
    node.call("PUT", "api/users/bob", {"password": "a secret", "tags": ""})
    node.call("GET", "api/backup")
    channel = open_channel(node)
    channel.queue_purge(channel.queue_declare("purged").method.queue)
    node.call("DELETE", "api/queues/%2F/purged")
    channel.connection._impl._transport._sock.shutdown(2)
    lines = [
        "(user 'guest') has logged in to the API",
        "(user 'guest') has asked for PUT /api/users/bob: 201 Created",
        "(user 'guest') has asked for GET /api/backup: 200 OK",
        "(user 'guest', vhost '/') has logged in",
        "(user 'guest', vhost '/') asks to purge queue 'purged'",
        "(user 'guest', vhost '/') has gone without closing its connection",
    ]
    for line in lines:
        eventually(line, lambda line=line: line in node.log())
    assert "a secret" not in node.log()


def test_a_history_outlives_a_restart_of_every_node_and_is_replayed_ahead_of_new_messages(nodes: list[Node]) -> None:
    channel = open_channel(nodes[0])
    channel.exchange_declare("chat", "x-recent-history", durable=True, arguments={"x-recent-history-length": 3})
    for number in range(5):
        channel.basic_publish("chat", "old", str(number).encode())
    for node in nodes:
        node.kill()
    for node in nodes:
        node.start()
    nodes[1].wait_until_ready()
    channel = open_channel(nodes[1])
    queue = bound(channel, "chat")
    channel.basic_publish("chat", "new", b"5")
    assert [body for _, _, body in read_until(channel, queue, {"new"})] == [b"2", b"3", b"4", b"5"]
