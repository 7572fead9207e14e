"""Clients of MQTT, STOMP and the stream protocol. Each ends at its first failure, and is then started again."""

import asyncio
import queue
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event

import rstream
import stomp
from paho.mqtt import client as paho

from nodes import Node, host_and_port

from .topology import MQTT, STOMP, STREAM

REST, WAIT = 0.1, 15

FAILURES = (stomp.exception.StompException, rstream.exceptions.ServerError, queue.Empty, EOFError)

Note = Callable[[bytes, bool], None]


@contextmanager
def open_device(node: Node, name: str, on_message: Callable | None = None) -> Iterator[paho.Client]:
    device = paho.Client(paho.CallbackAPIVersion.VERSION2, name, clean_session=not on_message)
    device.username_pw_set("guest", "guest")
    device.on_message = on_message
    device.connect(*host_and_port(node.mqtt), keepalive=WAIT)
    try:
        yield device
    finally:
        device.disconnect()


def turn(device: paho.Client) -> None:
    if device.loop(REST) != paho.MQTT_ERR_SUCCESS:
        raise ConnectionError


def subscribe_mqtt(node: Node) -> None:
    """Makes the session, so that it misses nothing."""
    with open_device(node, "receiver", print) as device:
        granted = []
        device.on_subscribe = lambda *_: granted.append(True)
        device.subscribe(MQTT.name, qos=1)
        while not granted:
            turn(device)


def send_mqtt(numbers: Iterator[int], confirmed: list[int], node: Node, is_over: Event) -> None:
    with open_device(node, "sender") as device:
        while not is_over.wait(REST):
            sent = device.publish(MQTT.name, b"%d" % (number := next(numbers)), qos=1)
            while sent.rc == paho.MQTT_ERR_SUCCESS and not sent.is_published():
                turn(device)
            if sent.rc != paho.MQTT_ERR_SUCCESS:
                return
            confirmed.append(number)


def receive_mqtt(note: Note, node: Node, is_over: Event) -> None:
    with open_device(node, "receiver", lambda _, __, message: note(message.payload, message.dup)) as device:
        while not is_over.is_set():
            turn(device)


class Frames(stomp.ConnectionListener):
    def __init__(self) -> None:
        self.arrived: queue.Queue[stomp.utils.Frame] = queue.Queue()
        self.on_message = self.on_receipt = self.on_error = self.arrived.put


@contextmanager
def open_stomp(node: Node) -> Iterator[tuple[stomp.Connection12, queue.Queue]]:
    connection, frames = stomp.Connection12([host_and_port(node.stomp)], vhost="/", reconnect_attempts_max=1), Frames()
    connection.set_listener("soak", frames)
    connection.connect("guest", "guest")
    try:
        yield connection, frames.arrived
    finally:
        connection.transport.disconnect_socket()


def send_stomp(numbers: Iterator[int], confirmed: list[int], node: Node, is_over: Event) -> None:
    with open_stomp(node) as (connection, frames):
        while not is_over.wait(REST):
            connection.send(f"/amq/queue/{STOMP.name}", str(number := next(numbers)), receipt="sent")
            if frames.get(timeout=WAIT).cmd != "RECEIPT":
                return
            confirmed.append(number)


def receive_stomp(note: Note, node: Node, is_over: Event) -> None:
    with open_stomp(node) as (connection, frames):
        connection.subscribe(f"/amq/queue/{STOMP.name}", "soak", "client-individual")
        while not is_over.is_set() and (frame := frames.get(timeout=WAIT)).cmd == "MESSAGE":
            note(frame.body.encode(), frame.headers.get("redelivered") == "true")
            connection.ack(frame.headers["ack"])


def send_to_stream(numbers: Iterator[int], confirmed: list[int], node: Node, is_over: Event) -> None:
    async def send() -> None:
        producer = rstream.Producer(*host_and_port(node.stream), username="guest", password="guest")
        await asyncio.wait_for(producer.start(), WAIT)
        while not is_over.is_set():
            message = rstream.AMQPMessage(body=b"%d" % (number := next(numbers)))
            await asyncio.wait_for(producer.send_wait(STREAM.name, message), WAIT)
            confirmed.append(number)
            await asyncio.sleep(REST)

    asyncio.run(send())


class StreamReader:
    """Goes on from the last offset that it has read, and so has to see each offset once."""

    def __init__(self, note: Note) -> None:
        self.note, self.offsets = note, list[int]()

    def __call__(self, node: Node, is_over: Event) -> None:
        asyncio.run(self.read(node, is_over))

    def take(self, message: rstream.AMQPMessage, context: rstream.MessageContext) -> None:
        self.offsets.append(context.offset)
        self.note(bytes(message.body), False)
        self.heard = time.monotonic()

    async def read(self, node: Node, is_over: Event) -> None:
        consumer = rstream.Consumer(*host_and_port(node.stream), username="guest", password="guest")
        start = rstream.ConsumerOffsetSpecification(rstream.OffsetType.OFFSET, len(self.offsets))
        subscribing = consumer.subscribe(
            STREAM.name, self.take, decoder=rstream.amqp_decoder, offset_specification=start
        )
        await asyncio.wait_for(subscribing, WAIT)
        self.heard = time.monotonic()
        while not is_over.is_set() and time.monotonic() < self.heard + WAIT:
            await asyncio.sleep(REST)
