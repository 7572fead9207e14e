"""Outcomes and conversions. RabbitMQ 4.2.5 passes these too: give its address as AMQP_URL."""

import uuid
from collections.abc import Callable
from datetime import UTC, datetime

import pika
import pytest
from pika.adapters.blocking_connection import BlockingChannel
from proton import Data, Delivery, Message, int32, symbol, timestamp, ubyte, ulong
from proton.reactor import AtMostOnce
from proton.utils import LinkDetached

from client import Client, settle
from nodes import eventually

Declare = Callable[..., str]
UUID = uuid.UUID(int=7)


def get(channel: BlockingChannel, queue: str) -> tuple[pika.BasicProperties, bytes]:
    return eventually("a message", lambda: (got := channel.basic_get(queue, auto_ack=True))[0] and got[1:])


def test_a_message_of_many_frames_comes_back_as_it_was_sent(client: Client, declare: Declare) -> None:
    address = f"/queues/{declare()}"
    fields = {"id": UUID, "subject": "s", "correlation_id": ulong(3), "reply_to": "anywhere", "group_sequence": 4}
    fields |= {"body": {"nested": [1.5, None, "x" * 400_000]}, "properties": {"n": ubyte(1)}, "durable": True}
    assert client.send(address, Message(annotations={symbol("x-mine"): 1}, **fields)) == [Delivery.ACCEPTED]
    message = client.receiver(address).accept()
    assert {name: getattr(message, name) for name in fields} == fields
    assert message.annotations == {"x-mine": 1, "x-exchange": "", "x-routing-key": address.split("/")[-1]}


def test_a_sender_hears_whether_its_message_found_a_place(
    client: Client, channel: BlockingChannel, declare: Declare
) -> None:
    queue, full = declare(), declare(queue_type="classic", max_length=0, overflow="reject-publish")
    channel.queue_bind(queue, "amq.direct", f"{queue}/é")
    routed, unrouted = f"/exchanges/amq.direct/{queue}%2F%C3%A9", "/exchanges/amq.direct/nowhere"
    outcomes = {routed: Delivery.ACCEPTED, unrouted: Delivery.RELEASED, f"/queues/{full}": Delivery.REJECTED}
    for address, outcome in outcomes.items():
        assert client.send(address, Message("fixed")) == [outcome]
        assert client.send(None, Message("relayed", address=address)) == [outcome]
    assert [message.body for message, _ in client.receiver(f"/queues/{queue}").drain(5)] == ["fixed", "relayed"]


@pytest.mark.parametrize(
    ("outcome", "failed", "count"),
    [(Delivery.RELEASED, False, 0), (Delivery.MODIFIED, False, 0), (Delivery.MODIFIED, True, 1)],
)
def test_a_message_given_back_comes_again(
    client: Client, declare: Declare, outcome: int, failed: bool, count: int
) -> None:
    address = f"/queues/{declare()}"
    client.send(address, Message("m"))
    receiver = client.receiver(address)
    message, delivery = receiver.take()
    assert (message.first_acquirer, message.delivery_count) == (True, 0)
    settle(delivery, outcome, failed)
    message = receiver.accept()
    assert (message.first_acquirer, message.delivery_count) == (False, count)


@pytest.mark.parametrize("outcome", [Delivery.REJECTED, Delivery.MODIFIED])
def test_a_refused_message_is_dead_lettered(client: Client, declare: Declare, outcome: int) -> None:
    dead = declare()
    queue = declare(dead_letter_exchange="", dead_letter_routing_key=dead)
    client.send(f"/queues/{queue}", Message("m"))
    settle(client.receiver(f"/queues/{queue}").take()[1], outcome, undeliverable=True)
    message = client.receiver(f"/queues/{dead}").accept()
    [death] = message.annotations["x-opt-deaths"].elements
    assert (message.body, death["queue"], death["reason"], death["count"]) == ("m", queue, "rejected", 1)
    assert (death["exchange"], death["routing-keys"].elements) == ("", (queue,))
    assert message.annotations["x-first-death-reason"] == "rejected"


def test_a_closed_link_returns_what_it_held_unless_that_came_settled(client: Client, declare: Declare) -> None:
    address = f"/queues/{declare()}"
    client.send(address, Message("gone"), Message("held"))
    for options in AtMostOnce(), None:
        receiver = client.receiver(address, options)
        receiver.take()
        receiver.blocking.close()
    assert client.receiver(address).accept().body == "held"


@pytest.mark.parametrize("address", ["/queues/absent", "/exchanges/absent/key"])
def test_a_link_to_nothing_is_refused(client: Client, address: str) -> None:
    with pytest.raises(LinkDetached, match="amqp:not-found"):
        client.send(address, Message("m"))


def test_from_1_0_to_0_9_1(client: Client, channel: BlockingChannel, declare: Declare) -> None:
    queue = declare(queue_type="classic")
    message = Message(b"body", inferred=True, durable=True, priority=3, ttl=60, id=UUID, correlation_id=ulong(9))
    message.user_id, message.group_id, message.creation_time = b"guest", "app", 1_700_000_000.5
    message.content_type, message.content_encoding, message.reply_to = "text/plain", "gzip", "/queues/a%20b"
    message.properties = {"text": "é", "int": int32(-1), "flag": True, "bytes": b"\xff", "time": timestamp(5000)}
    message.annotations = {symbol("x-note"): "n", symbol("x-basic-type"): "kind"}
    client.send(f"/queues/{queue}", message, Message(["a value"], id=b"\0\xff"))
    properties, body = get(channel, queue)
    expected = {"delivery_mode": 2, "priority": 3, "expiration": "60000", "message_id": UUID.urn, "type": "kind"}
    expected |= {"correlation_id": "9", "user_id": "guest", "app_id": "app", "timestamp": 1_700_000_000}
    expected |= {"content_type": "text/plain", "content_encoding": "gzip", "reply_to": "a b"}
    assert ({name: getattr(properties, name) for name in expected}, body) == (expected, b"body")
    headers = {"text": "é", "int": -1, "flag": True, "bytes": b"\xff", "x-note": "n"}
    assert properties.headers.items() >= (headers | {"time": datetime.fromtimestamp(5, UTC)}).items()

    properties, body = get(channel, queue)
    assert (properties.type, properties.delivery_mode, properties.message_id) == ("amqp-1.0", None, None)
    assert properties.headers["x-message-id"] == b"\0\xff"
    section = Data()
    section.decode(body)
    assert section.get_object().value == ["a value"]
    channel.basic_publish("", queue, body, pika.BasicProperties(type="amqp-1.0"))
    assert client.receiver(f"/queues/{queue}").accept().body == ["a value"]


def test_from_0_9_1_to_1_0(client: Client, channel: BlockingChannel, declare: Declare) -> None:
    queue = declare()
    headers = {"text": "é", "int": 1, "list": [1], "x-list": [1, "a"], "x-table": {"a": True}}
    properties = pika.BasicProperties("text/plain", "gzip", headers, 2, 3, "c", "a b", "60000", UUID.urn)
    properties.timestamp, properties.type, properties.user_id, properties.app_id = 1_700_000_000, "kind", "guest", "app"
    channel.basic_publish("", queue, b"body", properties)
    message = client.receiver(f"/queues/{queue}").accept()
    expected = {"body": b"body", "inferred": True, "durable": True, "priority": 3, "ttl": 60, "id": UUID}
    expected |= {"correlation_id": "c", "user_id": b"guest", "creation_time": 1_700_000_000}
    expected |= {"content_type": "text/plain", "content_encoding": "gzip", "reply_to": "/queues/a%20b"}
    assert {name: getattr(message, name) for name in expected} == expected
    assert message.properties == {"text": "é", "int": 1}
    annotations = {"x-list": [1, "a"], "x-table": {"a": True}, "x-basic-type": "kind"}
    # RabbitMQ has the app-id as the group-id, and Lockstep in an annotation.
    assert (message.group_id or message.annotations.pop("x-basic-app-id")) == "app"
    assert message.annotations == annotations | {"x-exchange": "", "x-routing-key": queue}


def test_request_and_reply_within_1_0(client: Client, urls: list[str], declare: Declare) -> None:
    address, replies, server = f"/queues/{declare()}", client.receiver(None), Client(urls[-1])
    client.send(address, Message("ping", reply_to=replies.link.remote_source.address, id=1))
    request = server.receiver(address).accept()
    server.send(None, Message("pong", address=request.reply_to, correlation_id=request.id))
    reply = replies.accept()
    assert (reply.body, reply.correlation_id) == ("pong", 1)
    server.connection.close()


def test_request_and_reply_across_the_protocols(client: Client, channel: BlockingChannel, declare: Declare) -> None:
    queue, replies = declare(), client.receiver(None)
    client.send(f"/queues/{queue}", Message(b"ping", inferred=True, reply_to=replies.link.remote_source.address))
    properties, body = get(channel, queue)
    own = channel.queue_declare("", exclusive=True).method.queue
    channel.basic_publish("", properties.reply_to, body + b" pong", pika.BasicProperties(reply_to=own))
    reply = replies.accept()
    client.send(reply.reply_to, Message(bytes(reply.body) + b" thanks", inferred=True))
    assert get(channel, own)[1] == b"ping pong thanks"
