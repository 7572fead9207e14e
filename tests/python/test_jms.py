"""Topics, subscriptions and selectors, with Proton sending what the mapping of JMS to AMQP says."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import pika
import pytest
from pika.adapters.blocking_connection import BlockingChannel
from pika.exceptions import ChannelClosedByBroker
from proton import Delivery, Described, Link, Message, Terminus, symbol, ulong
from proton.reactor import Copy, DurableSubscription, Filter, LinkOption, Selector
from proton.utils import LinkDetached

from client import Capabilities, Client, Receiver, settle
from nodes import PATIENCE, Node, eventually, running

Declare = Callable[..., str]
TOPIC, DURABLE = Capabilities("topic"), DurableSubscription()


class NoSource(LinkOption):
    def apply(self, link: Link) -> None:
        link.source.type = Terminus.UNSPECIFIED


@pytest.fixture
def topic() -> str:
    return f"news.{uuid.uuid4().hex}"


def numbers(*values: int) -> list[Message]:
    return [Message(value, durable=True, properties={"n": value}) for value in values]


def publish(client: Client, topic: str, *values: int) -> None:
    assert client.send(f"topic://{topic}", *numbers(*values)) == [Delivery.ACCEPTED] * len(values)


def suspend(client: Client, receiver: Receiver) -> None:
    """Leaves a durable subscription as it is, and returns once the broker has let go of it."""
    receiver.link.detach()
    client.connection.create_sender(None, name=uuid.uuid4().hex).close()


def test_each_subscriber_gets_what_its_pattern_and_selector_take(urls: list[str], client: Client, topic: str) -> None:
    other = Client(urls[-1])
    no_local = Filter({symbol("no-local"): Described(ulong(0x468C00000003), "NoLocalFilter{}")})
    publish(client, topic, 0)
    everything, even = client.receiver(topic, TOPIC), client.receiver("news.*", [TOPIC, Selector("n % 2 = 0")])
    foreign = client.receiver(topic, [TOPIC, no_local])
    publish(client, topic, 1, 2)
    relayed = Message(4, address=topic, properties={"n": 4}, annotations={symbol("x-opt-jms-dest"): 1})
    other.send(None, relayed)
    assert [it.bodies() for it in (everything, even, foreign)] == [[1, 2, 4], [2, 4], [4]]
    other.connection.close()


def test_a_durable_subscription_lasts_until_it_is_closed_or_changed(client: Client, topic: str) -> None:
    def subscribe(selector: str) -> Receiver:
        return client.receiver(topic, [TOPIC, DURABLE, Selector(selector)], name=topic)

    suspend(client, subscribe("n > 1"))
    publish(client, topic, 1, 2)
    assert (again := subscribe("n > 1")).bodies() == [2]
    suspend(client, again)
    publish(client, topic, 3)
    assert (changed := subscribe("n > 2")).bodies() == []
    suspend(client, changed)
    publish(client, topic, 4)
    found = client.connection.container.create_receiver(client.connection.conn, name=topic, options=NoSource())
    client.connection.wait(lambda: found.remote_source.address == topic)
    found.close()
    client.connection.wait(lambda: found.state & Link.REMOTE_CLOSED)
    assert subscribe("n > 2").bodies() == []


def test_a_durable_subscription_outlives_a_restart(tmp_path: Path, topic: str) -> None:
    with running(tmp_path, "") as [node]:

        def subscribe() -> tuple[Client, Receiver]:
            client = Client(node.url, container_id="shop")
            return client, client.receiver(topic, [TOPIC, DURABLE, Selector("n <> 2")], name="audit")

        client, _ = subscribe()
        publish(client, topic, 1, 2)
        node.kill()
        node.start()
        node.wait_until_ready()
        publish(Client(node.url), topic, 2, 3)
        assert subscribe()[1].bodies() == [1, 3]
        assert node.get("api/queues/%2F/jms-durable-shop%7Caudit/bindings")[1]["arguments"] == {"x-selector": "n <> 2"}


@pytest.mark.parametrize("durability", [[], [DURABLE]])
def test_a_shared_subscription_gives_each_message_to_one(
    urls: list[str], client: Client, topic: str, durability: list[LinkOption]
) -> None:
    other, shared = Client(urls[-1]), [Capabilities("topic", "shared", "global"), *durability]
    first, second = client.receiver(topic, shared, f"{topic}|global"), other.receiver(topic, shared, f"{topic}|global2")
    with pytest.raises(LinkDetached, match=r"resource-locked.*another topic or selector"):
        Client(urls[0]).receiver(topic, [*shared, Selector("n = 1")], f"{topic}|global3")
    publish(client, topic, 1, 2, 3)
    assert [first.accept().body, second.accept().body, first.accept().body] == [1, 2, 3]
    if durability:
        with pytest.raises(LinkDetached, match="resource-locked"):
            second.blocking.close()
            other.connection.wait(lambda: False)
    # Proton reports the link's error once more.
    with suppress(LinkDetached):
        other.connection.close()


def test_a_temporary_topic_and_a_qualified_queue(client: Client, topic: str) -> None:
    temporary = client.receiver(None, Capabilities("temporary-topic"))
    client.send(temporary.link.remote_source.address, Message("reply"))
    assert temporary.bodies() == ["reply"]
    client.receiver(f"{topic}::{topic}.audit", TOPIC).blocking.close()
    publish(client, topic, 1)
    assert client.receiver(f"/queues/{topic}.audit").bodies() == [1]


def test_a_selector_takes_from_the_middle_of_a_queue_and_leaves_the_rest_in_order(
    cluster: list[Node], client: Client, declare: Declare
) -> None:
    queue = declare()
    client.send(queue, *numbers(*range(6)))
    assert client.receiver(queue, [Copy(), Selector("n BETWEEN 2 AND 3")]).bodies() == [2, 3]
    odd = client.receiver(queue, Selector("n % 2 = 1"))
    client.send(queue, *numbers(6, 7))
    settle(odd.take()[1], Delivery.RELEASED)
    client.send(queue)
    assert odd.bodies() == [1, 3, 5, 7]
    listed = eventually("the consumer", lambda: cluster[1].get(f"api/queues/%2F/{queue}")["consumer_details"])
    assert listed[0]["arguments"] == {"x-selector": "n % 2 = 1"}
    assert client.receiver(queue).bodies() == [0, 2, 4, 6]
    with pytest.raises(LinkDetached, match=r"invalid-field.*position 7"):
        client.receiver(queue, Selector("n = 1 1"))


@pytest.mark.parametrize("kind", ["classic", "stream"])
def test_a_consumer_and_a_binding_of_0_9_1_have_selectors(
    channel: BlockingChannel, declare: Declare, kind: str
) -> None:
    queue, offset = declare(queue_type=kind), {"x-stream-offset": "first"} if kind == "stream" else {}
    channel.queue_bind(queue, "amq.direct", queue, {"x-selector": "n > 0"})
    for n in (0, 1, 2, 3, 4):
        channel.basic_publish("amq.direct", queue, b"%d" % n, pika.BasicProperties(headers={"n": n}))
    deliveries = channel.consume(queue, arguments={"x-selector": "n IN (0, 2, 4)", **offset})
    assert [next(deliveries)[2] for _ in range(2)] == [b"2", b"4"]
    with pytest.raises(ChannelClosedByBroker, match=r"406.*position 3"):
        channel.queue_bind(queue, "amq.direct", "", {"x-selector": "n ?"})


def test_a_decimal_header_is_a_number(channel: BlockingChannel, declare: Declare) -> None:
    queue = declare()
    for total in ("99.5", "150.1"):
        channel.basic_publish("", queue, total, pika.BasicProperties(headers={"total": Decimal(total)}))
    selecting = {"x-selector": "total > 100 AND total = 150.1"}
    assert next(channel.consume(queue, auto_ack=True, arguments=selecting, inactivity_timeout=PATIENCE))[2] == b"150.1"
    channel.cancel()
