"""Proton, a step at a time."""

import uuid
from collections import deque

from proton import UNDESCRIBED, Array, Data, Delivery, Event, Link, Message, Terminus, symbol
from proton.handlers import MessagingHandler, TransactionHandler
from proton.reactor import LinkOption, Transaction
from proton.utils import BlockingConnection, BlockingSender, LinkDetached

from nodes import PATIENCE

Options = LinkOption | list[LinkOption] | None


class Temporary(LinkOption):
    """RabbitMQ makes no dynamic node without this."""

    def apply(self, link: Link) -> None:
        link.source.expiry_policy = Terminus.EXPIRE_WITH_LINK
        link.source.capabilities.put_object(Array(UNDESCRIBED, Data.SYMBOL, symbol("temporary-queue")))


class Capabilities(LinkOption):
    """What the broker's end of the link is asked to be."""

    def __init__(self, *names: str) -> None:
        self.names = Array(UNDESCRIBED, Data.SYMBOL, *map(symbol, names))

    def apply(self, link: Link) -> None:
        (link.source if link.is_receiver else link.target).capabilities.put_object(self.names)


class Receiver(MessagingHandler):
    """It gives credit only when a message is wanted."""

    def __init__(self, connection: BlockingConnection, address: str | None, options: Options, name: str = "") -> None:
        super().__init__(prefetch=0, auto_accept=False)
        self.connection = connection
        self.arrived: deque[tuple[Message, Delivery]] = deque()
        name, dynamic = name or str(uuid.uuid4()), address is None
        self.blocking = connection.create_receiver(address, 0, dynamic, self, name, options)
        self.link = self.blocking.link

    def on_message(self, event: Event) -> None:
        self.arrived.append((event.message, event.delivery))
        self.connection.container.yield_()

    def on_link_error(self, event: Event) -> None:
        raise LinkDetached(event.link)

    def on_link_flow(self, _: Event) -> None:
        self.connection.container.yield_()

    def take(self) -> tuple[Message, Delivery]:
        if not self.arrived and not self.link.credit:
            self.link.flow(1)
        self.connection.wait(lambda: bool(self.arrived))
        return self.arrived.popleft()

    def bodies(self) -> list[object]:
        """Accepts all that there is."""
        drained = self.drain(1000)
        for _, delivery in drained:
            settle(delivery, Delivery.ACCEPTED)
        return [message.body for message, _ in drained]

    def accept(self) -> Message:
        message, delivery = self.take()
        settle(delivery, Delivery.ACCEPTED)
        return message

    def drain(self, count: int) -> list[tuple[Message, Delivery]]:
        self.link.drain(count)
        self.connection.wait(lambda: not self.link.draining() and not self.link.queued)
        return [self.arrived.popleft() for _ in range(len(self.arrived))]


class Client(TransactionHandler):
    def __init__(self, url: str, **options: str) -> None:
        self.connection = BlockingConnection(url, timeout=PATIENCE, allow_insecure_mechs=True, **options)
        self.verdicts: deque[bool] = deque()
        self.management: tuple[BlockingSender, Receiver] | None = None

    def send(self, address: str | None, *messages: Message) -> list[int]:
        """Gives each one's outcome."""
        sender = self.connection.create_sender(address, name=str(uuid.uuid4()))
        return [sender.send(message, error_states=[]).remote_state for message in messages]

    def receiver(self, address: str | None, options: Options = None, name: str = "") -> Receiver:
        """With no address, it has a dynamic node."""
        return Receiver(self.connection, address, options if address or options else Temporary(), name)

    def manage(self, method: str, path: str, body: object = None) -> tuple[int, object]:
        """Gives the status and the body of the management node's response."""
        if not self.management:
            sender = self.connection.create_sender("/management", name="pair")
            self.management = sender, self.receiver("/management", name="pair")
        request = Message(body, id=uuid.uuid4(), address=path, subject=method, reply_to="$me")
        self.management[0].send(request)
        response = self.management[1].accept()
        assert response.correlation_id == request.id
        return int(response.subject), response.body

    def declare(self) -> Transaction:
        transaction = self.connection.container.declare_transaction(self.connection.conn, self)
        assert self.verdict()
        return transaction

    def discharge(self, transaction: Transaction, fails: bool) -> bool:
        transaction.discharge(fails)
        return self.verdict()

    def verdict(self) -> bool:
        self.connection.wait(lambda: bool(self.verdicts))
        return self.verdicts.popleft()

    def on_transaction_declared(self, _: Event) -> None:
        self.verdicts.append(True)
        self.connection.container.yield_()

    def on_transaction_commit_failed(self, _: Event) -> None:
        self.verdicts.append(False)
        self.connection.container.yield_()

    on_transaction_committed = on_transaction_aborted = on_transaction_declared


def settle(delivery: Delivery, outcome: int, failed: bool = False, undeliverable: bool = False) -> None:
    delivery.local.failed, delivery.local.undeliverable = failed, undeliverable
    delivery.update(outcome)
    delivery.settle()
