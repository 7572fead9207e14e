"""With AMQP_URL set, the tests that need no more than a URL use that broker."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress

import pika
import pytest
from pika.adapters.blocking_connection import BlockingChannel
from proton import ProtonException

from client import Client
from nodes import Node, members


@pytest.fixture(scope="session")
def cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[list[Node]]:
    nodes = members(tmp_path_factory.mktemp("nodes"))
    for node in nodes:
        node.start()
    try:
        for node in nodes:
            node.wait_until_ready()
        yield nodes
    finally:
        for node in nodes:
            node.kill()


@pytest.fixture
def urls(request: pytest.FixtureRequest) -> list[str]:
    if given := os.environ.get("AMQP_URL"):
        return [given.removesuffix("/%2F").removesuffix("/%2f")]
    return [node.url for node in request.getfixturevalue("cluster")]


@pytest.fixture
def client(urls: list[str]) -> Iterator[Client]:
    client = Client(urls[0])
    yield client
    with suppress(ProtonException):
        client.connection.close()


@pytest.fixture
def channel(urls: list[str]) -> Iterator[BlockingChannel]:
    """It speaks 0-9-1, to another node."""
    connection = pika.BlockingConnection(pika.URLParameters(urls[-1]))
    channel = connection.channel()
    channel.confirm_delivery()
    yield channel
    with suppress(pika.exceptions.AMQPError):
        connection.close()


@pytest.fixture
def declare(channel: BlockingChannel) -> Callable[..., str]:
    """Makes a quorum queue. `max_length=1` stands for the argument `x-max-length`."""

    def declare(**arguments: object) -> str:
        arguments = {
            f"x-{key.replace('_', '-')}": value for key, value in {"queue_type": "quorum", **arguments}.items()
        }
        return channel.queue_declare(uuid.uuid4().hex, durable=True, arguments=arguments).method.queue

    return declare
