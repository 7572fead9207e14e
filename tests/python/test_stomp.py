"""STOMP with stomp.py, and by hand where a client library would refuse to misbehave."""

import queue
import socket
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress

import pika
import pytest
import stomp
import websocket
from pika.adapters.blocking_connection import BlockingChannel
from proton import Message
from stomp.utils import Frame

from client import Client
from nodes import PATIENCE, Node, eventually, host_and_port


class Session(stomp.ConnectionListener):
    """A client whose calls wait for their receipts."""

    def __init__(self, node: Node, kind: type = stomp.Connection12) -> None:
        self.messages, self.answers = queue.Queue(), queue.Queue()
        self.connection = kind([host_and_port(node.stomp)], **({"vhost": "/"} if kind is stomp.Connection12 else {}))
        self.connection.set_listener("test", self)
        self.connection.connect("guest", "guest", wait=True)

    def on_message(self, frame: Frame) -> None:
        self.messages.put(frame)

    def on_receipt(self, frame: Frame) -> None:
        self.answers.put(frame)

    on_error = on_receipt

    def ask(self, command: str, body: str = "", **headers: object) -> Frame:
        headers = {name.replace("_", "-"): str(value) for name, value in headers.items()}
        self.connection.send_frame(command, {**headers, "receipt": "r"}, body)
        return self.answers.get(timeout=PATIENCE)

    def do(self, command: str, body: str = "", **headers: object) -> None:
        answer = self.ask(command, body, **headers)
        assert answer.cmd == "RECEIPT", answer.body

    def next(self) -> Frame:
        return self.messages.get(timeout=PATIENCE)


Sessions = Callable[..., Session]


@pytest.fixture
def session(cluster: list[Node]) -> Iterator[Sessions]:
    made: list[Session] = []
    yield lambda place=0, *more: made.append(Session(cluster[place], *more)) or made[-1]
    for each in made:
        with suppress(stomp.exception.NotConnectedException, OSError):
            each.connection.disconnect()


@pytest.fixture
def name() -> str:
    return uuid.uuid4().hex


@pytest.mark.parametrize("kind", [stomp.Connection10, stomp.Connection11, stomp.Connection12])
def test_each_version_reaches_each_kind_of_destination(session: Sessions, name: str, kind: type) -> None:
    sender, receiver = session(0, kind), session(1, kind)
    pairs = [
        (f"/queue/{name}", f"/amq/queue/{name}", f"/queue/{name}"),
        (f"/topic/{name}.*", f"/topic/{name}.a%2Fb", f"/topic/{name}.a%2Fb"),
        (f"/exchange/amq.direct/{name}",) * 3,
    ]
    for number, (source, target, shown) in enumerate(pairs):
        receiver.do("SUBSCRIBE", destination=source, id=number)
        sender.do("SEND", "héllo", destination=target, colour="a:b")
        got = receiver.next()
        assert [got.body, *map(got.headers.get, ["destination", "subscription", "colour"])] == [
            "héllo",
            shown,
            str(number),
            "a:b",
        ]


def test_an_ack_covers_only_its_own_subscription_and_a_nack_requeues_or_discards(
    cluster: list[Node], session: Sessions, name: str
) -> None:
    client, modes = session(), ["client-individual", "client"]
    for mode in modes:
        for body in "abc":
            client.do("SEND", body, destination=f"/queue/{name}{mode}")
        client.do("SUBSCRIBE", destination=f"/queue/{name}{mode}", id=mode, ack=mode, prefetch_count=3)
    ids = [client.next().headers["ack"] for _ in range(6)]
    client.do("ACK", id=ids[5])
    client.do("NACK", id=ids[1])
    again = client.next()
    assert (again.body, again.headers["redelivered"]) == ("b", "true")
    client.do("NACK", id=ids[2], requeue="false")
    client.do("DISCONNECT")
    paths = [f"api/queues/%2F/{name}{mode}" for mode in modes]
    eventually("the counts", lambda: [cluster[0].get(path)["messages"] for path in paths] == [2, 0])


def test_a_transaction_sends_and_acks_together_or_not_at_all(
    session: Sessions, channel: BlockingChannel, name: str
) -> None:
    client = session()
    client.do("SEND", "in", destination=f"/queue/{name}")
    client.do("SUBSCRIBE", destination=f"/queue/{name}", id=1, ack="client-individual")
    delivery = client.next().headers["ack"]
    for end in ("ABORT", "COMMIT"):
        client.do("BEGIN", transaction="t")
        client.do("SEND", end, destination=f"/queue/{name}-out", transaction="t", persistent="true", priority=3)
        client.do("ACK", id=delivery, transaction="t")
        client.do(end, transaction="t")
    client.do("DISCONNECT")
    got, stored, body = channel.basic_get(f"{name}-out", auto_ack=True)
    assert (body, got.message_count, stored.delivery_mode, stored.priority, stored.headers) == (
        b"COMMIT",
        0,
        2,
        3,
        None,
    )
    assert channel.basic_get(name)[0] is None


def test_a_temporary_queue_gets_the_reply_of_an_amqp_service(
    session: Sessions, channel: BlockingChannel, declare: Callable
) -> None:
    client, service = session(), declare()
    client.do("SEND", "ping", destination=f"/amq/queue/{service}", reply_to="/temp-queue/a", correlation_id="7")
    _, request, _ = channel.basic_get(service, auto_ack=True)
    channel.basic_publish("", request.reply_to, b"pong", pika.BasicProperties(correlation_id=request.correlation_id))
    reply = client.next()
    assert (reply.body, reply.headers["subscription"], reply.headers["correlation-id"]) == (
        "pong",
        "/temp-queue/a",
        "7",
    )


def test_a_durable_subscription_outlives_its_node_until_it_is_unsubscribed(
    cluster: list[Node], session: Sessions
) -> None:
    terms = {"destination": "/topic/news", "id": "reader", "durable": "true", "auto_delete": "false"}
    session(0).do("SUBSCRIBE", **terms, ack="client")
    cluster[0].kill()
    session(1).do("SEND", "meanwhile", destination="/topic/news")
    cluster[0].start()
    back = session(2)
    back.do("SUBSCRIBE", **terms)
    assert back.next().body == "meanwhile"
    cluster[0].wait_until_ready()
    # RabbitMQ 4.2.5 gives the queue this name.
    name = "stomp-subscription-4nVvzVGvGXmuH5JXuuSbkA"
    assert name in [it["name"] for it in cluster[2].get("api/queues")]
    back.do("UNSUBSCRIBE", **terms)
    assert name not in [it["name"] for it in cluster[2].get("api/queues")]


def test_a_stream_is_replayed_from_an_offset(session: Sessions, name: str) -> None:
    client, stream = session(), {"destination": f"/queue/{name}", "x_queue_type": "stream"}
    for body in "abc":
        client.do("SEND", body, **stream)
    client.do("SUBSCRIBE", **stream, id=1, ack="client", prefetch_count=1, x_stream_offset="offset=1")
    for offset, body in [("1", "b"), ("2", "c")]:
        got = client.next()
        assert (got.headers["x-stream-offset"], got.body) == (offset, body)
        client.do("ACK", id=got.headers["ack"])


def test_a_message_that_a_full_queue_refuses_gets_an_error_in_place_of_its_receipt(
    session: Sessions, name: str
) -> None:
    client, full = session(), {"destination": f"/queue/{name}", "x_max_length": 1, "x_overflow": "reject-publish"}
    client.do("SEND", "a", **full)
    answer = client.ask("SEND", "b", **full)
    assert (answer.cmd, answer.headers["receipt-id"]) == ("ERROR", "r")


CONNECT = b"CONNECT\naccept-version:1.2\nheart-beat:0,0\n\n\0"


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (b"GET / HTTP/1.1\r\nHost: x\r\n\r\n\0", "has to be a CONNECT"),
        (b"CONNECT\naccept-version:2.0\n\n\0", "the versions are"),
        (b"CONNECT\nlogin:guest\npasscode:hunter2\n\n\0", "Login was refused"),
        (b"CONNECT\nhost:nowhere\n\n\0", "vhost nowhere not found"),
        (b"CONNECT\nheart-beat:1000,0\n\n\0", "missed two heart-beats"),
        (CONNECT + b"SEND\n\n\0", "needs the header 'destination'"),
        (CONNECT + b"SEND\ndestination:orders\n\n\0", "does not begin with /queue/"),
        (CONNECT + b"SEND\ndestination:/exchange/none\n\n\0", "no exchange 'none'"),
        (CONNECT + b"SEND\na:\\t\n\n\0", "unknown escape"),
        (CONNECT + b"SEND\ncontent-length:99999999999\n\n", "larger than the limit"),
        (CONNECT + b"SEND\ncontent-length:1\n\nab\0", "longer than its content-length"),
        (CONNECT + b"SEND\n" + b"a" * 70_000, "headers have more than"),
        (CONNECT + b"ACK\nid:7\n\n\0", "had no message"),
        (CONNECT + b"COMMIT\ntransaction:t\n\n\0", "no transaction 't'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_frame_ends_its_connection_with_the_cause(cluster: list[Node], sent: bytes, cause: str) -> None:
    with socket.create_connection(host_and_port(cluster[0].stomp), PATIENCE) as connection:
        connection.sendall(sent)
        heard, reader = b"", connection.makefile("rb")
        while not (b"ERROR\n" in heard and heard.endswith(b"\0\n")):
            assert (line := reader.readline()), heard
            heard += line
    assert cause in heard.decode() and b"hunter2" not in heard


def test_a_websocket_checks_its_path_and_its_origin_and_keeps_pages_from_guest(cluster: list[Node]) -> None:
    def greeting(path: str = "/ws", **options: object) -> str:
        plain = socket.create_connection(host_and_port(cluster[0].web_stomp), PATIENCE)
        try:
            link = websocket.create_connection(f"ws://{cluster[0].web_stomp}{path}", socket=plain, **options)
            link.send(CONNECT.decode())
            return link.recv()
        except websocket.WebSocketBadStatusException as refusal:
            return str(refusal.status_code)
        finally:
            plain.close()

    assert greeting(suppress_origin=True, subprotocols=["v10.stomp", "v12.stomp"]).startswith("CONNECTED\n")
    assert greeting("/other", suppress_origin=True) == "404"
    assert [greeting(origin=it) for it in ("https://elsewhere.example", "null", "http://127.0.0.1.example")] == [
        "403"
    ] * 3
    for origin in ("http://127.0.0.1:8080", "https://shop.example"):
        assert "a web page cannot log in as this user" in greeting(origin=origin)


def test_a_send_to_a_queue_that_has_been_deleted_gets_no_receipt(
    session: Sessions, channel: BlockingChannel, name: str
) -> None:
    client = session()
    client.do("SUBSCRIBE", destination=f"/queue/{name}", id=1, auto_delete="true")
    client.do("UNSUBSCRIBE", id=1)
    client.do("SEND", "declares it again", destination=f"/queue/{name}")
    assert channel.queue_delete(name).method.message_count == 1
    assert "has been deleted" in client.ask("SEND", "lost", destination=f"/queue/{name}").body


def test_a_transaction_that_sends_to_a_deleted_queue_acks_nothing(
    session: Sessions, channel: BlockingChannel, name: str
) -> None:
    client = session()
    for declared in (name, f"{name}-out"):
        client.do("SEND", "in", destination=f"/queue/{declared}")
    client.do("SUBSCRIBE", destination=f"/queue/{name}", id=1, ack="client-individual")
    delivery = client.next().headers["ack"]
    channel.queue_delete(f"{name}-out")
    client.do("BEGIN", transaction="t")
    client.do("SEND", "out", destination=f"/queue/{name}-out", transaction="t")
    client.do("ACK", id=delivery, transaction="t")
    assert "none of the transaction was applied" in client.ask("COMMIT", transaction="t").body
    assert eventually("the input to return", lambda: channel.basic_get(name, auto_ack=True)[2]) == b"in"


def test_a_websocket_that_pings_and_reads_nothing_is_closed(cluster: list[Node]) -> None:
    with socket.create_connection(host_and_port(cluster[0].web_stomp), PATIENCE) as plain:
        link = websocket.create_connection(f"ws://{cluster[0].web_stomp}/ws", socket=plain, suppress_origin=True)
        link.send(CONNECT.decode())
        link.recv()
        with pytest.raises(ConnectionError):
            for _ in range(400):
                plain.sendall((b"\x89\xfd\0\0\0\0" + b"p" * 125) * 1000)


@pytest.mark.parametrize("kind", ["queue", "topic"])
def test_a_subscription_gets_only_what_it_selects(session: Sessions, name: str, kind: str) -> None:
    client, destination = session(), f"/{kind}/{name}"
    client.do("SUBSCRIBE", destination=destination, id=1, selector="colour = 'red'")
    for colour in ("blue", "red"):
        client.do("SEND", colour, destination=destination, colour=colour)
    assert client.next().body == "red"
    assert "position 8" in client.ask("SUBSCRIBE", destination=destination, id=2, selector="colour ?").body


def test_a_durable_subscription_takes_a_new_selector_in_place_of_the_old(session: Sessions, name: str) -> None:
    terms = {"destination": f"/topic/{name}", "id": name, "durable": "true", "auto_delete": "false"}
    client = session()
    client.do("SUBSCRIBE", **terms)
    client.do("UNSUBSCRIBE", id=name)
    client.do("SUBSCRIBE", **terms, selector="colour = 'red'")
    for colour in ("blue", "red"):
        client.do("SEND", colour, destination=f"/topic/{name}", colour=colour)
    assert client.next().body == "red"


def test_the_text_of_a_1_0_message_comes_as_text(session: Sessions, client: Client, name: str) -> None:
    subscriber = session()
    subscriber.do("SUBSCRIBE", destination=f"/queue/{name}", id=1)
    client.send(f"/queues/{name}", Message("some text"))
    assert subscriber.next().body == "some text"
