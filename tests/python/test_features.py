"""What RabbitMQ lacks over 1.0."""

import time
import uuid
from collections.abc import Callable

import pika
import pytest
from pika.adapters.blocking_connection import BlockingChannel
from proton import Delivery, Message, symbol, timestamp
from proton.reactor import Copy
from proton.utils import ConnectionClosed, LinkDetached

from client import Client, settle

Declare = Callable[..., str]


def bodies(client: Client, address: str) -> list[object]:
    return [message.body for message, _ in client.receiver(address).drain(1000)]


def test_a_bare_name_makes_its_queue_and_a_copy_leaves_the_messages(client: Client) -> None:
    queue = f"orders.{uuid.uuid4()}"
    client.send(queue, *map(Message, range(5)))
    browser = client.receiver(queue, Copy())
    assert [browser.accept().body for _ in range(2)] == [0, 1]
    assert [message.body for message, _ in browser.drain(10)] == [2, 3, 4]
    client.send(queue, Message(5))
    assert browser.accept().body == 5
    assert bodies(client, queue) == list(range(6))


def test_a_browser_keeps_to_its_own_queue(client: Client, channel: BlockingChannel, declare: Declare) -> None:
    queue = declare()
    client.send(queue, Message("first"))
    browser = client.receiver(queue, Copy())
    assert browser.accept().body == "first"
    channel.queue_delete(queue)
    channel.queue_declare(queue, exclusive=True)
    channel.basic_publish("", queue, b"private")
    with pytest.raises(LinkDetached, match="resource-deleted"):
        browser.take()


def test_the_hostname_names_the_virtual_host(urls: list[str]) -> None:
    Client(urls[0], virtual_host="vhost:/").connection.close()
    with pytest.raises(ConnectionClosed, match="absent"):
        Client(urls[0], virtual_host="vhost:absent").receiver(None)


def test_ids_priorities_and_times_to_live(client: Client, declare: Declare) -> None:
    dead = declare()
    queue = declare(deduplication_window=60_000, max_priority=9, dead_letter_exchange="", dead_letter_routing_key=dead)
    ids = ["a", uuid.uuid4(), b"\xff", 7]
    client.send(queue, Message("brief", ttl=0.001, priority=9))
    assert client.receiver(dead).accept().body == "brief"
    outcomes = client.send(queue, *(Message(place, id=id, priority=place) for place, id in enumerate(ids * 2)))
    assert (outcomes, bodies(client, queue)) == ([Delivery.ACCEPTED] * 8, [3, 2, 1, 0])


def test_no_priority_means_four(client: Client, declare: Declare) -> None:
    queue = declare(max_priority=9)
    client.send(queue, Message(3, priority=3), Message(4), Message(5, priority=5))
    assert bodies(client, queue) == [5, 4, 3]


def test_a_group_of_0_9_1_is_the_group_id(client: Client, channel: BlockingChannel, declare: Declare) -> None:
    queue = declare()
    channel.basic_publish("", queue, b"", pika.BasicProperties(app_id="app", headers={"x-group-id": "group"}))
    assert client.receiver(queue).accept().group_id == "group"


def test_a_group_has_one_message_out_at_a_time(client: Client, declare: Declare) -> None:
    queue = declare()
    client.send(queue, *(Message(body, group_id=body[0]) for body in ["a1", "a2", "b1"]))
    receiver = client.receiver(queue)
    first, second = receiver.drain(5)
    assert [first[0].body, second[0].body] == ["a1", "b1"]
    settle(first[1], Delivery.ACCEPTED)
    assert receiver.accept().body == "a2"


@pytest.mark.parametrize("annotation", ["x-opt-delivery-delay", "x-opt-delivery-time"])
def test_a_delayed_message_is_not_early(client: Client, declare: Declare, annotation: str) -> None:
    queue, due = declare(), time.time() + 0.5
    value = 500 if annotation.endswith("delay") else timestamp(due * 1000)
    late, bad = (Message("late", annotations={symbol(annotation): it}) for it in (value, "soon"))
    assert client.send(queue, late, bad) == [Delivery.ACCEPTED, Delivery.REJECTED]
    assert client.receiver(queue).accept().body == "late"
    assert time.time() >= due - 0.002


def test_absolute_times_delay_and_expire_a_message(client: Client, declare: Declare) -> None:
    dead, due = declare(), time.time() + 0.5
    queue = declare(dead_letter_exchange="", dead_letter_routing_key=dead)
    receiver = client.receiver(queue)
    receiver.link.flow(5)
    scheduled = Message("scheduled", properties={"_AMQ_SCHED_DELIVERY": int(due * 1000)})
    client.send(queue, Message("past", expiry_time=due - 60), scheduled, Message("fresh", expiry_time=due + 600))
    assert sorted(receiver.accept().body for _ in range(2)) == ["fresh", "scheduled"]
    assert time.time() >= due - 0.002
    receiver.blocking.close()
    client.send(queue, Message("soon", expiry_time=time.time() + 0.2))
    letters = client.receiver(dead)
    assert [letters.accept().body for _ in range(2)] == ["past", "soon"]


def test_a_direct_reply_reaches_a_requester_of_0_9_1(
    client: Client, channel: BlockingChannel, declare: Declare
) -> None:
    queue, replies = declare(), []
    channel.basic_consume("amq.rabbitmq.reply-to", lambda *got: replies.append(got[-1]), auto_ack=True)
    channel.basic_publish("", queue, b"ping", pika.BasicProperties(reply_to="amq.rabbitmq.reply-to"))
    address = client.receiver(queue).accept().reply_to
    client.send(address, Message(b"fixed", inferred=True))
    client.send(None, Message(b"relayed", inferred=True, address=address))
    transaction = client.declare()
    transaction.send(client.connection.create_sender(address).link, Message(b"committed", inferred=True))
    assert client.discharge(transaction, fails=False)
    while len(replies) < 3:
        channel.connection.process_data_events(1)
    assert replies == [b"fixed", b"relayed", b"committed"]
