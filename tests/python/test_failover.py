"""The third and fourth of the five failures, as they were reported, with a client that reconnects."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from proton import Message, ProtonException

from client import Client
from nodes import Node, eventually

KILLS = 6
KILLS_MAX = 100
BATCH = 5


def under_leader_kills(
    nodes: list[Node],
    queue: str,
    work: Callable[[Client, threading.Event], None],
    is_enough: Callable[[], bool],
    clients: int = 1,
) -> None:
    """Kills each new leader on sight, until enough is done. Each client reconnects until its `work` returns."""
    is_over = threading.Event()

    def kill_leaders() -> None:
        try:
            asked = nodes[0]
            for kills in range(KILLS_MAX):
                if kills >= KILLS and is_enough():
                    return
                name = eventually("a leader", lambda node=asked: node.get(f"api/queues/%2F/{queue}")["leader"])
                leader = next(node for node in nodes if node.name == name)
                leader.kill()
                leader.start()
                leader.wait_until_ready()
                asked = leader
        finally:
            is_over.set()

    def keep_working(first: int) -> None:
        for node in itertools.islice(itertools.cycle(nodes), first, None):
            with suppress(ProtonException):
                client = Client(node.url)
                work(client, is_over)
                client.connection.close()
                return

    with ThreadPoolExecutor() as pool:
        for task in [pool.submit(kill_leaders), *(pool.submit(keep_working, first) for first in range(clients))]:
            task.result()


def contents(node: Node, queue: str) -> list[int]:
    client = Client(node.url)
    count = node.get(f"api/queues/%2F/{queue}")["messages"]
    receiver = client.receiver(queue)
    receiver.link.flow(count)
    bodies = [receiver.take()[0].body for _ in range(count)]
    assert receiver.drain(1) == []
    client.connection.close()
    return bodies


def test_a_transactional_sender_outlives_every_new_leader(cluster: list[Node], declare: Callable[..., str]) -> None:
    queues, batches, committed = [declare(), declare()], itertools.count(), []

    def send(client: Client, is_over: threading.Event) -> None:
        senders = [client.connection.create_sender(queue).link for queue in queues]
        while True:
            was_over, batch, transaction = is_over.is_set(), next(batches), client.declare()
            for sender, _ in itertools.product(senders, range(BATCH)):
                transaction.send(sender, Message(batch, durable=True))
            client.connection.wait(lambda: not any(sender.queued for sender in senders))
            assert client.discharge(transaction, fails=False)
            committed.append(batch)
            if was_over:
                return

    under_leader_kills(cluster, queues[0], send, lambda: len(committed) > KILLS)
    first, second = contents(cluster[0], queues[0]), contents(cluster[1], queues[1])
    assert first == second == [batch for batch in sorted(set(first)) for _ in range(BATCH)]
    assert set(first) >= set(committed) and len(committed) > KILLS


def test_competing_receivers_that_roll_back_and_close_keep_every_message_in_its_place(
    cluster: list[Node], declare: Callable[..., str]
) -> None:
    work, done, count = declare(delivery_limit=-1), declare(), 200
    filler = Client(cluster[0].url)
    filler.send(work, *(Message(number, durable=True) for number in range(count)))
    filler.connection.close()
    rounds, committed = itertools.count(), threading.Event()

    def pass_on(client: Client, is_over: threading.Event) -> None:
        sender, receiver, rival = (
            client.connection.create_sender(done).link,
            client.receiver(work),
            client.receiver(work),
        )
        while not is_over.is_set():
            held, transaction = receiver.drain(BATCH), client.declare()
            for message, delivery in held:
                transaction.send(sender, Message(message.body, durable=True))
                transaction.accept(delivery)
            client.connection.wait(lambda: not sender.queued)
            # Its deliveries race the returns of the rollback, and then go back with its link.
            rival.link.flow(2)
            fails = next(rounds) % 10 != 1
            if client.discharge(transaction, fails) and held and not fails:
                committed.set()
            rival.blocking.close()
            rival = client.receiver(work)

    under_leader_kills(cluster, work, pass_on, committed.is_set, clients=2)
    eventually("the returns", lambda: cluster[0].get(f"api/queues/%2F/{work}")["messages_unacknowledged"] == 0)
    left, passed = contents(cluster[1], work), contents(cluster[2], done)
    assert passed and left == sorted(left)
    assert sorted(left + passed) == list(range(count))
