"""What RabbitMQ's own clients of AMQP 1.0 use, with Proton sending what they do."""

import uuid
from collections.abc import Callable

import pytest
from proton import Delivery, Described, Message, symbol, ulong
from proton.reactor import AtMostOnce, Filter
from proton.utils import LinkDetached

from client import Capabilities, Client, settle
from nodes import Node

Declare = Callable[..., str]


def test_the_management_node_declares_binds_purges_and_deletes(client: Client) -> None:
    name = uuid.uuid4().hex
    queue, exchange, arguments = f"/queues/a%20{name}", f"/exchanges/{name}", {"x-queue-type": "quorum"}
    status, info = client.manage("PUT", queue, {"arguments": arguments})
    assert (status, info["name"], info["type"], info["arguments"]) == (201, f"a {name}", "quorum", arguments)
    assert info["leader"] in info["replicas"].elements
    assert client.manage("PUT", queue, {"arguments": arguments})[0] == 200
    assert client.manage("PUT", exchange, {"type": "headers"}) == (204, None)
    binding = {"source": name, "destination_queue": f"a {name}", "binding_key": "k;=", "arguments": {"colour": "red"}}
    assert client.manage("POST", "/bindings", binding) == (204, None)
    client.send(exchange, Message(properties={"colour": "red"}))
    assert client.manage("GET", queue)[1]["message_count"] == 1
    assert client.manage("DELETE", f"{queue}/messages") == (200, {"message_count": 1})
    listing = f"/bindings?src={name}&dstq=a+{name}&key=k%3B%3D"
    status, [listed] = client.manage("GET", listing)
    assert client.manage("DELETE", listed.pop("location")) == (204, None)
    assert (listed, client.manage("GET", listing)) == (binding, (200, []))
    for expected, cause, request in [
        (409, "inequivalent", ("PUT", queue, {})),
        (400, "'colour' is not one of", ("PUT", queue, {"colour": "red"})),
        (400, "'durable' is not a boolean", ("PUT", queue, {"durable": "yes"})),
        (400, "255 bytes", ("GET", f"/queues/{'q' * 256}")),
        (400, "no operation GET /users", ("GET", "/users")),
        (403, "amq.", ("PUT", "/queues/amq.mine", {})),
        (404, "no queue", ("GET", "/queues/absent")),
    ]:
        status, text = client.manage(*request)
        assert status == expected and cause in text, text
    assert client.manage("DELETE", exchange) == (204, None)
    assert client.manage("DELETE", queue) == (200, {"message_count": 0})


def test_direct_replies_wait_for_credit_and_their_address_ends_with_the_link(urls: list[str], client: Client) -> None:
    server, volatile = Client(urls[-1]), [Capabilities("rabbitmq:volatile-queue"), AtMostOnce()]
    links = [client.receiver(None, volatile) for _ in range(2)]
    addresses = [it.link.remote_source.address for it in links]
    for address in addresses:
        server.send(address, Message(address), Message("second"))
    assert [[it.take()[0].body for _ in range(2)] for it in links] == [[it, "second"] for it in addresses]
    assert links[0].drain(3) == []
    links[0].blocking.close()
    assert [server.manage("GET", address)[0] for address in addresses] == [404, 200]
    server.connection.close()


def test_a_modified_message_keeps_its_annotations_also_as_a_dead_letter(client: Client, declare: Declare) -> None:
    dead = declare()
    queue = declare(dead_letter_exchange="", dead_letter_routing_key=dead)
    client.send(queue, Message("first", annotations={symbol("x-kept"): 1}), Message("second"))
    receiver, seen = client.receiver(queue), []
    for added, undeliverable in [({"x-try": ulong(1)}, False), ({"x-try": [2], "x-why": "bad"}, True)]:
        message, delivery = receiver.take()
        seen.append((message.body, message.annotations.get("x-try")))
        delivery.local.annotations = {symbol(name): value for name, value in added.items()}
        settle(delivery, Delivery.MODIFIED, undeliverable=undeliverable)
    letter = client.receiver(dead).accept().annotations
    assert seen == [("first", None), ("first", 1)]
    assert (letter["x-kept"], letter["x-try"], letter["x-why"]) == (1, [2], "bad")


def test_a_management_request_may_have_its_body_first(client: Client, declare: Declare) -> None:
    """RabbitMQ's Python client sends them so."""
    path = f"/queues/{declare()}"
    assert client.manage("GET", path)[0] == 200 and client.management
    sender, receiver = client.management
    request = Message(id="first", address=path, subject="GET", reply_to="$me").encode()
    sender.link.delivery("first")
    sender.link.stream(b"\x00\x53\x77\x40" + request)
    sender.link.advance()
    assert receiver.accept().subject == "200"


def test_annotations_that_a_publish_may_not_have_are_left_out(client: Client, declare: Declare) -> None:
    queue = declare()
    client.send(queue, Message("only"))
    receiver = client.receiver(queue)
    for name, value in [("x-group-id", True), ("x-opt-delivery-time", "soon"), ("x-first-death-reason", "made up")]:
        _, delivery = receiver.take()
        delivery.local.annotations = {symbol(name): value}
        settle(delivery, Delivery.MODIFIED)
    assert set(receiver.accept().annotations) <= {"x-exchange", "x-routing-key", "x-delivery-count"}


def test_a_stream_is_filtered_by_properties_and_by_sql(client: Client, declare: Declare) -> None:
    stream, id = declare(queue_type="stream"), uuid.uuid4()
    client.send(
        stream,
        Message(0, subject="order_new", properties={"total": 5, "a]b": "it's"}),
        Message(1, subject="orders", id=id, properties={"total": 50}, priority=9),
        Message(2, subject="refund", properties={"total": 7.5}),
    )

    def read(name: str, value: object) -> list[object]:
        filters = {"rabbitmq:stream-offset-spec": "first", f"amqp:{name}-filter": value}
        described = {symbol(key): Described(symbol(key), value) for key, value in filters.items()}
        return client.receiver(stream, Filter(described)).bodies()

    assert read("properties", {symbol("subject"): "&p:order_"}) == [0]
    assert read("properties", {symbol("message-id"): id, symbol("subject"): "&s:s"}) == [1]
    assert read("application-properties", {"total": 7.5}) == [2]
    assert read("application-properties", {"a]b": "it's"}) == [0]
    assert read("sql", "total > 6 AND (header.priority = 9 OR properties.subject LIKE 'ref%')") == [1, 2]
    with pytest.raises(LinkDetached, match="no property 'colour'"):
        read("properties", {symbol("colour"): "red"})


def test_a_client_without_a_login_is_guest_and_meets_rabbitmq(cluster: list[Node]) -> None:
    client = Client(f"amqp://{cluster[0].amqp}", allowed_mechs="ANONYMOUS")
    assert client.connection.conn.remote_properties["product"] == "RabbitMQ"
    assert client.send(uuid.uuid4().hex, Message(user_id=b"guest")) == [Delivery.ACCEPTED]
    client.connection.close()
