"""The load of `cargo bench -- cpu-scripts` through pika: `load.py URI QUEUE COUNT SIZE WINDOW`."""

import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import pika
from pika.channel import Channel
from pika.frame import Method
from pika.spec import Basic


def publish(uri: str, queue: str, count: int, size: int, window: int) -> None:
    body, properties = bytes(size), pika.BasicProperties(delivery_mode=2)
    unconfirmed: set[int] = set()
    sent = 0

    def fill_window(channel: Channel) -> None:
        nonlocal sent
        while sent < count and len(unconfirmed) < window:
            channel.basic_publish("", queue, body, properties)
            sent += 1
            unconfirmed.add(sent)
        if not unconfirmed:
            connection.ioloop.stop()

    def on_confirm(channel: Channel, frame: Method) -> None:
        if not isinstance(frame.method, Basic.Ack):
            raise RuntimeError("a message was not taken")
        last = frame.method.delivery_tag
        unconfirmed.difference_update([tag for tag in unconfirmed if tag <= last] if frame.method.multiple else [last])
        fill_window(channel)

    def on_channel(channel: Channel) -> None:
        channel.confirm_delivery(lambda frame: on_confirm(channel, frame), lambda _: fill_window(channel))

    connection = pika.SelectConnection(pika.URLParameters(uri), lambda it: it.channel(on_open_callback=on_channel))
    connection.ioloop.start()


def consume(uri: str, queue: str, count: int, window: int) -> None:
    with pika.BlockingConnection(pika.URLParameters(uri)) as connection:
        channel = connection.channel()
        channel.basic_qos(prefetch_count=window)
        for _, (delivery, _, _) in zip(range(count), channel.consume(queue), strict=False):
            channel.basic_ack(delivery.delivery_tag)


def main() -> None:
    warnings.filterwarnings("ignore", "BlockingConnection is deprecated")
    uri, queue = sys.argv[1:3]
    count, size, window = map(int, sys.argv[3:])
    with ProcessPoolExecutor(1) as pool:
        consuming = pool.submit(consume, uri, queue, count, window)
        publish(uri, queue, count, size, window)
        consuming.result()


if __name__ == "__main__":
    main()
