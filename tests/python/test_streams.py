"""Streams, with rstream, which is RabbitMQ's own client of the stream protocol, and with Proton."""

import asyncio
import itertools
import uuid
from collections.abc import Callable
from contextlib import suppress

import rstream
from pika.adapters.blocking_connection import BlockingChannel
from proton import Described, Message, symbol
from proton.reactor import Filter
from rstream import AMQPMessage, ConsumerOffsetSpecification, OffsetType

from client import Client
from nodes import PATIENCE, Node, eventually


def login(node: Node) -> dict:
    host, port = node.stream.split(":")
    return {"host": host, "port": int(port), "username": "guest", "password": "guest"}


def numbered(number: int, **fields: object) -> AMQPMessage:
    return AMQPMessage(body=str(number).encode(), **fields)


class Inbox:
    """The offsets and numbers that a subscription gets."""

    def __init__(self) -> None:
        self.arrived: asyncio.Queue[tuple[int, int]] = asyncio.Queue()

    def __call__(self, message: AMQPMessage, context: rstream.MessageContext) -> None:
        self.arrived.put_nowait((context.offset, int(message.body)))

    async def take(self, count: int) -> list[tuple[int, int]]:
        return [await asyncio.wait_for(self.arrived.get(), PATIENCE) for _ in range(count)]


async def subscribe(consumer: rstream.Consumer, stream: str, offset: int = 0, **options: object) -> Inbox:
    start = ConsumerOffsetSpecification(OffsetType.OFFSET, offset)
    await consumer.subscribe(
        stream, inbox := Inbox(), decoder=rstream.amqp_decoder, offset_specification=start, **options
    )
    return inbox


def test_each_protocol_reads_what_the_others_wrote(
    cluster: list[Node], client: Client, channel: BlockingChannel
) -> None:
    stream = uuid.uuid4().hex

    async def run() -> list[tuple[int, int]]:
        async with rstream.Producer(**login(cluster[0])) as producer, rstream.Consumer(**login(cluster[1])) as consumer:
            await producer.create_stream(stream)
            inbox = await subscribe(consumer, stream)
            await producer.send_sub_entry(stream, [numbered(0), numbered(1)], rstream.CompressionType.Gzip)
            batched = await inbox.take(2)
            await producer.send_wait(stream, numbered(2, application_properties={"colour": "red"}))
            channel.basic_publish("", stream, b"3")
            client.send(f"/queues/{stream}", Message(body=b"4", inferred=True))
            return batched + await inbox.take(3)

    assert asyncio.run(run()) == [(number, number) for number in range(5)]

    channel.basic_qos(prefetch_count=10)
    deliveries = itertools.islice(channel.consume(stream, arguments={"x-stream-offset": 1}), 4)
    read = [
        (properties.headers["x-stream-offset"], body, properties.headers.get("colour"))
        for _, properties, body in deliveries
    ]
    assert read == [(1, b"1", None), (2, b"2", "red"), (3, b"3", None), (4, b"4", None)]

    name = symbol("rabbitmq:stream-offset-spec")
    receiver = client.receiver(f"/queues/{stream}", Filter({name: Described(name, "first")}))
    messages = [receiver.accept() for _ in range(5)]
    assert [(it.annotations["x-stream-offset"], int(bytes(it.body))) for it in messages] == [(n, n) for n in range(5)]


def test_one_reader_of_a_name_is_active_and_the_next_goes_on_from_its_offset(
    cluster: list[Node], declare: Callable
) -> None:
    stream = declare(queue_type="stream")

    async def resume(_: bool, context: rstream.EventContext) -> rstream.OffsetSpecification:
        with suppress(rstream.OffsetNotFound):
            return rstream.OffsetSpecification(
                OffsetType.OFFSET, await context.consumer.query_offset(stream, "app") + 1
            )
        return rstream.OffsetSpecification(OffsetType.OFFSET, 0)

    async def run() -> None:
        options = {"properties": {"single-active-consumer": "true", "name": "app"}, "consumer_update_listener": resume}
        async with rstream.Producer(**login(cluster[0])) as producer, rstream.Consumer(**login(cluster[2])) as second:
            async with rstream.Consumer(**login(cluster[1])) as first:
                active, waiting = await subscribe(first, stream, **options), await subscribe(second, stream, **options)
                await producer.send_wait(stream, numbered(0))
                assert await active.take(1) == [(0, 0)]
                states = [it["activity_status"] for it in cluster[0].get("api/stream/consumers")]
                assert sorted(states) == ["single_active", "waiting"]
                await first.store_offset(stream, "app", 0)
                assert await first.query_offset(stream, "app") == 0
            await producer.send_wait(stream, numbered(1))
            assert await waiting.take(1) == [(1, 1)]

    asyncio.run(run())


def test_a_super_stream_keeps_each_key_in_one_partition(cluster: list[Node]) -> None:
    name = uuid.uuid4().hex

    async def key_of(message: AMQPMessage) -> str:
        return str(int(message.body) % 5)

    async def run() -> dict[int, set[str]]:
        options = {"super_stream": name, **login(cluster[0])}
        creation, arrived = rstream.SuperStreamCreationOption(n_partitions=3), asyncio.Queue()
        producer = rstream.SuperStreamProducer(
            super_stream_creation_option=creation, routing_extractor=key_of, routing=rstream.RouteType.Hash, **options
        )
        async with producer, rstream.SuperStreamConsumer(**options) as consumer:
            await consumer.subscribe(
                lambda it, context: arrived.put_nowait((it, context)), decoder=rstream.amqp_decoder
            )
            for number in range(50):
                await producer.send(numbered(number))
            places: dict[int, set[str]] = {}
            for _ in range(50):
                message, context = await asyncio.wait_for(arrived.get(), PATIENCE)
                places.setdefault(int(message.body) % 5, set()).add(context.stream)
            return places

    places = asyncio.run(run()).values()
    assert [len(streams) for streams in places] == [1] * 5
    assert len(set.union(*places)) > 1


def test_a_named_producer_and_a_reader_come_through_the_deaths_of_their_leaders(
    cluster: list[Node], declare: Callable
) -> None:
    """Both are connected to the leader when it dies. The producer then sends everything again."""
    stream, read, each = declare(queue_type="stream"), [], 300

    async def run(node: Node, count: int, dies: bool) -> None:
        never = rstream.recovery.BackOffRecoveryStrategy(False)
        producer, consumer = rstream.Producer(**login(node), recovery_strategy=never), rstream.Consumer(**login(node))
        inbox = await subscribe(consumer, stream, len(read))
        for first in range(0, count, 10):
            batch = [rstream.RawMessage(bytes(numbered(number)), number + 1) for number in range(first, first + 10)]
            await producer.send_batch(stream, batch, publisher_name="writer")
        read.extend(await inbox.take(count - len(read) - (each // 2 if dies else 0)))
        if dies:
            node.kill()
        # The client raises all sorts of errors when it closes a connection that is lost.
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(producer.close(), consumer.close(), return_exceptions=True), 1)

    for turn in range(1, 5):
        name = eventually("a leader", lambda: cluster[0].get(f"api/queues/%2F/{stream}")["leader"])
        leader = next(node for node in cluster if node.name == name)
        asyncio.run(run(leader, turn * each, dies=turn < 4))
        if turn < 4:
            leader.start()
            leader.wait_until_ready()
    assert read == [(number, number) for number in range(4 * each)]
    described = cluster[1].get(f"api/queues/%2F/{stream}")
    assert (described["messages"], described["producers"]) == (4 * each, [{"name": "writer", "sequence": 4 * each}])
