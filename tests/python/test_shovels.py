"""Shovels and federation pass a message of AMQP 1.0 on whole, also with a broker of that protocol at either end."""

import time
import urllib.error
import uuid
from collections.abc import Callable, Iterator

import pytest
from pika.adapters.blocking_connection import BlockingChannel
from proton import Message, symbol, ulong

from client import Client
from nodes import Node, eventually

Declare = Callable[..., str]
Shovel = Callable[..., str]


@pytest.fixture
def shovel(cluster: list[Node]) -> Iterator[Shovel]:
    names: list[str] = []

    def start(**keys: object) -> str:
        value = {"src_uri": cluster[1].url, "dest_uri": cluster[2].url, **keys}
        name = uuid.uuid4().hex
        body = {"value": {key.replace("_", "-"): value for key, value in value.items()}}
        cluster[0].call("PUT", f"api/parameters/shovel/%2F/{name}", body)
        names.append(name)
        return name

    yield start
    for name in names:
        cluster[0].call("DELETE", f"api/parameters/shovel/%2F/{name}")


def end(side: str, protocol: str, queue: str) -> dict[str, str]:
    if protocol == "amqp10":
        return {f"{side}_protocol": protocol, f"{side}_address": f"/queues/{queue}"}
    return {f"{side}_queue": queue}


def bare(message: Message) -> bytes:
    message.annotations, message.instructions, message.first_acquirer = None, None, False
    return bytes(message.encode())


@pytest.mark.parametrize("source", ["amqp091", "amqp10"])
@pytest.mark.parametrize("destination", ["amqp091", "amqp10"])
def test_a_shovel_keeps_every_section_and_the_order(
    client: Client, declare: Declare, shovel: Shovel, source: str, destination: str
) -> None:
    first, second = declare(), declare()
    odd = {"id": uuid.uuid4(), "subject": "s", "group_sequence": 7, "properties": {"n": ulong(1), "s": symbol("x")}}
    sent = [Message({"list": [1, None]}, durable=True, **odd), Message("x" * 300_000), *map(Message, range(100))]
    client.send(first, *sent)
    shovel(**end("src", source, first), **end("dest", destination, second), src_prefetch_count=20)
    receiver = client.receiver(second)
    assert [bare(receiver.accept()) for _ in sent] == [bare(message) for message in sent]
    eventually("the acks", lambda: client.manage("GET", f"/queues/{first}")[1]["message_count"] == 0)


def test_a_shovel_selects_and_adds_to_what_it_moves(client: Client, declare: Declare, shovel: Shovel) -> None:
    first, second = declare(), declare()
    client.send(first, *(Message([n], subject="kept", properties={"n": ulong(n)}) for n in range(3)))
    added = {"dest_application_properties": {"via": "shovel"}, "dest_message_annotations": {"x-hop": 1}}
    shovel(src_queue=first, dest_queue=second, src_consumer_args={"x-selector": "n = 1"}, **added)
    moved = client.receiver(second).accept()
    assert (moved.body, moved.subject, moved.properties) == ([1], "kept", {"n": 1, "via": "shovel"})
    assert moved.annotations["x-hop"] == 1
    assert client.receiver(first).bodies() == [[0], [2]]


def test_a_refused_address_or_message_is_named_and_nothing_is_lost(
    cluster: list[Node], client: Client, declare: Declare, shovel: Shovel
) -> None:
    def error_of(name: str) -> str:
        return next((it.get("last_error") or "" for it in cluster[0].get("api/links") if it["name"] == name), "")

    first, full = declare(), declare(queue_type="classic", max_length=1, overflow="reject-publish")
    missing = shovel(**end("src", "amqp10", "absent"), dest_queue=first)
    eventually("the refusal", lambda: "amqp:not-found no queue 'absent'" in error_of(missing))
    client.send(first, *map(Message, range(3)))
    refused = shovel(src_queue=first, **end("dest", "amqp10", full), src_prefetch_count=1)
    eventually("the rejection", lambda: "a queue is full" in error_of(refused))
    receiver = client.receiver(full)
    assert [receiver.accept().body for _ in range(3)] == [0, 1, 2]


def test_a_shovelled_message_expires_when_it_would_have(
    client: Client, channel: BlockingChannel, declare: Declare, shovel: Shovel
) -> None:
    first, second, due = declare(), declare(), time.time() + 600
    client.send(first, Message("late", expiry_time=due))
    sent = time.time()
    eventually("some of its time to pass", lambda: time.time() > sent + 0.5)
    shovel(src_queue=first, dest_queue=second)
    eventually("the move", lambda: client.manage("GET", f"/queues/{second}")[1]["message_count"] == 1)
    _, properties, _ = channel.basic_get(second, auto_ack=True)
    assert 0 < int(properties.expiration) <= (due - sent - 0.5) * 1000


@pytest.mark.parametrize(
    "keys",
    [
        {"src_exchange": "amq.topic", "src_consumer_args": {"x-selector": "n = 1"}},
        {"src_protocol": "amqp10", "src_address": "topic://t"},
    ],
)
def test_a_source_that_would_lose_or_hoard_messages_is_refused(shovel: Shovel, keys: dict[str, object]) -> None:
    with pytest.raises(urllib.error.HTTPError, match="400"):
        shovel(**keys, dest_queue="q")
