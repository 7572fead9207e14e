"""Messages that each take so long to apply that a node does it on another thread."""

from contextlib import ExitStack
from pathlib import Path

import pika

from nodes import eventually, running

QUEUES, BURST = 5000, 100


def test_a_burst_into_thousands_of_queues_arrives_whole_at_every_node_though_one_is_killed(tmp_path: Path) -> None:
    with running(tmp_path, "", 3) as nodes, ExitStack() as stack:
        first, _, last = nodes
        names, arguments = [f"q{number}" for number in range(QUEUES)], {"x-deduplication-window": 3_600_000}
        binding = {"vhost": "/", "source": "amq.fanout", "destination_type": "queue", "routing_key": ""}
        queues = [{"vhost": "/", "name": name, "durable": True, "arguments": arguments} for name in names]
        bindings = [binding | {"destination": name} for name in names]
        first.call("POST", "api/definitions", {"queues": queues, "bindings": bindings})

        channel = stack.enter_context(pika.BlockingConnection(pika.URLParameters(first.url))).channel()
        for number in map(str, range(BURST)):
            channel.basic_publish("amq.fanout", "", number, pika.BasicProperties(message_id=number))
        eventually("the burst to begin", lambda: last.get("api/queues/%2F/q0")["messages"] > 3)
        last.kill()
        last.start()

        for node in nodes:
            eventually("the burst", lambda node=node: node.get(f"api/queues/%2F/{names[-1]}")["messages"] == BURST)
        assert [int(channel.basic_get(names[-1], auto_ack=True)[2]) for _ in range(BURST)] == list(range(BURST))
