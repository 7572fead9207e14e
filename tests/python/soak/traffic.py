"""Clients that connect again whenever they are cut off, and a record of what they saw."""

import itertools
import random
import subprocess
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from http.client import HTTPException
from threading import Event
from urllib.parse import quote

import pika
from pika.adapters.blocking_connection import BlockingChannel
from proton import Delivery, Message, ProtonException, Timeout

from client import Client, settle
from nodes import BINARY, Node

from . import protocols
from .protocols import FAILURES, REST
from .topology import AMQP_10, EVERY_FLOW, FLOWS, HOSTS, MQTT, STOMP, STREAM, Flow, sinks

Job = Callable[[Node, Event], None]


class Traffic:
    def __init__(self, nodes: list[Node]) -> None:
        self.nodes, self.numbers = nodes, itertools.count()
        self.confirmed: dict[str, list[int]] = {flow.name: [] for flow in EVERY_FLOW}
        self.arrived: dict[tuple[str, str], set[int]] = defaultdict(set)
        self.unmarked: dict[tuple[str, str], list[int]] = defaultdict(list)
        self.chores: Counter[str] = Counter()
        self.stream_reader = protocols.StreamReader(partial(self.note, *sinks(STREAM)))

    def missing(self) -> dict[str, int]:
        """By queue, the confirmed messages that have not arrived."""
        ways = ((flow.name, sink) for flow in EVERY_FLOW for sink in sinks(flow))
        counts = {sink[1]: len(set(self.confirmed[name]) - self.arrived[sink]) for name, sink in ways}
        return {queue: count for queue, count in counts.items() if count}

    def doubled(self) -> list[str]:
        """The queues in which a message came twice, and neither time as a redelivery."""
        return [queue for (_, queue), numbers in self.unmarked.items() if len(set(numbers)) < len(numbers)]

    def senders(self) -> list[Job]:
        others = [(MQTT, protocols.send_mqtt), (STOMP, protocols.send_stomp), (STREAM, protocols.send_to_stream)]
        jobs = [partial(send, self.numbers, self.confirmed[flow.name]) for flow, send in others]
        jobs += [partial(self.publish, flow) for flow in FLOWS]
        return [*jobs, self.send_10, self.ask, self.administer, self.load]

    def receivers(self) -> list[Job]:
        others = [(MQTT, protocols.receive_mqtt), (STOMP, protocols.receive_stomp)]
        jobs = [partial(receive, partial(self.note, *sinks(flow))) for flow, receive in others]
        jobs += [partial(self.consume, host) for host in HOSTS]
        return [*jobs, self.process, self.receive_10, self.stream_reader]

    @contextmanager
    def running(self, jobs: list[Job]) -> Iterator[None]:
        def persist(job: Job) -> None:
            while not is_over.wait(REST):
                with suppress(pika.exceptions.AMQPError, ProtonException, OSError, HTTPException, *FAILURES):
                    job(random.choice(self.nodes), is_over)

        is_over = Event()
        with ThreadPoolExecutor(len(jobs)) as pool:
            outcomes = pool.map(persist, jobs)
            try:
                yield
            finally:
                is_over.set()
            list(outcomes)

    def note(self, sink: tuple[str, str], body: bytes, is_redelivered: bool) -> None:
        self.arrived[sink].add(int(body))
        if not is_redelivered:
            self.unmarked[sink].append(int(body))

    def publish(self, flow: Flow, node: Node, is_over: Event) -> None:
        with open_channel(node, flow.host) as channel:
            channel.confirm_delivery()
            while not is_over.wait(REST):
                number = next(self.numbers)
                properties = pika.BasicProperties(message_id=str(number), **flow.properties)
                for _ in range(2 if flow.name == "repeated" else 1):
                    channel.basic_publish(flow.exchange, flow.name, b"%*d" % (flow.padding, number), properties)
                self.confirmed[flow.name].append(number)

    def consume(self, host: str, node: Node, is_over: Event) -> None:
        def take(
            queue: str, channel: BlockingChannel, delivery: pika.spec.Basic.Deliver, _: object, body: bytes
        ) -> None:
            self.note((host, queue), body, delivery.redelivered)
            channel.basic_ack(delivery.delivery_tag)

        def answer(channel: BlockingChannel, _: object, properties: pika.BasicProperties, body: bytes) -> None:
            channel.basic_publish("", properties.reply_to, body)

        with open_channel(node, host) as channel:
            channel.basic_qos(prefetch_count=50)
            for queue in (queue for flow in FLOWS for at, queue in sinks(flow) if at == host):
                channel.basic_consume(queue, partial(take, queue))
            if host == "/":
                channel.basic_consume("failing", lambda _, delivery, *__: channel.basic_reject(delivery.delivery_tag))
                channel.basic_consume("requests", answer, auto_ack=True)
            while channel.is_open and not is_over.is_set():
                channel.connection.process_data_events(REST)

    def process(self, node: Node, is_over: Event) -> None:
        with open_channel(node, "/") as channel:
            channel.tx_select()
            for delivery, _, body in channel.consume("repeated", inactivity_timeout=REST):
                if is_over.is_set():
                    return
                if delivery:
                    channel.basic_publish("", "processed", body)
                    channel.basic_ack(delivery.delivery_tag)
                    channel.tx_commit()

    def ask(self, node: Node, is_over: Event) -> None:
        """It comes and goes, with a queue of its own."""
        with open_channel(node, "/") as channel:
            channel.queue_bind(channel.queue_declare("", exclusive=True).method.queue, "amq.fanout")
            channel.basic_consume("amq.rabbitmq.reply-to", lambda *_: self.chores.update(["replies"]), auto_ack=True)
            channel.basic_publish("", "requests", b"", pika.BasicProperties(reply_to="amq.rabbitmq.reply-to"))
            channel.connection.process_data_events(1)

    def send_10(self, node: Node, is_over: Event) -> None:
        with open_client(node) as client:
            sender = client.connection.create_sender(AMQP_10.name)
            while not is_over.wait(REST):
                number = next(self.numbers)
                sender.send(Message(b"%d" % number, inferred=True))
                self.confirmed[AMQP_10.name].append(number)

    def receive_10(self, node: Node, is_over: Event) -> None:
        with open_client(node) as client:
            receiver = client.receiver(AMQP_10.name)
            receiver.link.flow(50)
            while not is_over.is_set():
                with suppress(Timeout):
                    client.connection.wait(lambda: bool(receiver.arrived), 1)
                    message, delivery = receiver.take()
                    self.note(sinks(AMQP_10)[0], bytes(message.body), not message.first_acquirer)
                    settle(delivery, Delivery.ACCEPTED)
                    receiver.link.flow(1)

    def administer(self, node: Node, is_over: Event) -> None:
        other = random.choice(self.nodes).name
        chores = [
            ("PUT", "api/vhosts/passing", {}),
            ("DELETE", "api/vhosts/passing", None),
            ("PUT", "api/users/passing", {"password": "passing", "tags": ""}),
            ("DELETE", "api/users/passing", None),
            ("PUT", "api/policies/%2F/bounded", {"pattern": "^plain$", "definition": {"max-length": 1 << 30}}),
            ("DELETE", "api/policies/%2F/bounded", None),
            ("PUT", f"api/replicas/lone/{other}", {}),
            ("PUT", "api/vhosts/lone", {"replicas": 1}),
            ("POST", "api/cluster/rebalance", {}),
            ("GET", "api/queues/%2F/delayed/messages?state=delayed", None),
            ("POST", "api/queues/%2F/load/messages/search", {"text": "absent"}),
            ("GET", "api/findings", None),
            ("GET", "api/connections", None),
            ("GET", "api/backup", None),
            ("GET", "metrics", None),
        ]
        is_over.wait(1)
        node.call(*random.choice(chores))
        self.chores["requests"] += 1

    def load(self, node: Node, is_over: Event) -> None:
        flags = "--queue load --predeclared --size 500 --confirm 200 --qos 200 --rate 1000 --time 10 --json"
        subprocess.run([BINARY, "perf", "--uri", node.url, *flags.split()], capture_output=True)


@contextmanager
def open_channel(node: Node, host: str) -> Iterator[BlockingChannel]:
    with pika.BlockingConnection(pika.URLParameters(f"{node.url}/{quote(host, safe='')}")) as connection:
        yield connection.channel()


@contextmanager
def open_client(node: Node) -> Iterator[Client]:
    client = Client(node.url)
    try:
        yield client
    finally:
        client.connection.close()
