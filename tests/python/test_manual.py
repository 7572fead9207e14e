"""Every fenced block of the manual is run as it is written, is an excerpt of a tested file, or is excused here."""

import json
import os
import re
import shlex
import sys
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import pytest

from manual import PAGES, ROOT, Block, Reader, blocks, reading

# The key is a block's checksum, so whoever changes one of these has to check it in another way.
EXCUSED = {
    "5c9a7051": "README: `cargo test`, which CI runs itself",
    "4096b192": "README: `cargo install` is a release build",
    "35c78781": "README: a release build, which the workflow for a tag runs",
    "405996ae": "architecture: a map of the source",
    "c03a7e14": "architecture: a diagram",
    "fb0582a5": "formats: a map of a data directory",
    "70a66f8b": "jms: needs Java and Qpid JMS",
    "6d4af215": "links: needs cargo and RabbitMQ",
    "6d40bd60": "performance: downloads RabbitMQ, and needs cargo",
}

# A block with this text is an excerpt of that file.
EXCERPTS = {
    "use lockstep::": "tests/broker/manual.rs",
    "channel.transaction()": "tests/broker/manual.rs",
    "lockstep::Cli::new()": "examples/custom.rs",
    "[plugins.tokens]": "examples/custom.toml",
    "[dependencies]": ".ci/run",
}

CHANNEL = """import pika
connection = pika.BlockingConnection()
channel = connection.channel()"""
CONFIRMING = f"{CHANNEL}\nchannel.confirm_delivery()"

STORIES: dict[str, Callable[[Reader], None]] = {}


def checksum(block: Block) -> str:
    return f"{zlib.crc32(block.text.encode()):08x}"


def source(block: Block) -> str | None:
    return next((path for piece, path in EXCERPTS.items() if piece in block.text), None)


def unindented(text: str) -> str:
    return "".join(f"\n{line.strip()}" for line in text.splitlines() if line.strip()) + "\n"


def test_each_excuse_and_story_is_for_something_in_the_manual() -> None:
    assert EXCUSED.keys() <= {checksum(block) for page in PAGES for block in blocks(page)}
    assert STORIES.keys() <= PAGES.keys()


def test_excerpts_are_verbatim() -> None:
    for block in (block for page in PAGES for block in blocks(page)):
        if path := source(block):
            text = block.text.replace('"../lockstep', '"../..')  # where the crate that CI builds finds this one
            assert unindented(text) in unindented((ROOT / path).read_text()), f"{path} does not have:\n{text}"


def follow(page: str, directory: Path) -> list[Block]:
    """Returns the blocks that nothing covers."""
    unread = [block for block in blocks(page) if checksum(block) not in EXCUSED and not source(block)]
    if page in STORIES:
        with reading(unread, directory) as reader:
            STORIES[page](reader)
    return unread


@pytest.fixture(scope="module")
def followed(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Iterator[dict[str, Future]]:
    """Follows the selected pages two at a time, since some spend their time waiting for a node's timers."""
    pages = [item.callspec.params["page"] for item in request.session.items if "followed" in item.fixturenames]
    pool = ThreadPoolExecutor(2)
    yield {page: pool.submit(follow, page, tmp_path_factory.mktemp(page)) for page in pages}
    pool.shutdown(cancel_futures=True)


@pytest.mark.skipif(os.geteuid() != 0, reason="namespaces need root")
@pytest.mark.parametrize("page", PAGES)
def test_a_reader_can_follow_the_page(page: str, followed: dict[str, Future]) -> None:
    assert not {checksum(block): block.text for block in followed[page].result()}, "nothing runs these blocks"


def story(page: str) -> Callable[[Callable[[Reader], None]], object]:
    return lambda steps: STORIES.setdefault(page, steps)


def certify(reader: Reader, host: str = "localhost") -> None:
    """With the commands of the page on security."""
    [commands] = [block.text for block in blocks("security") if "openssl req" in block.text]
    reader.sh(commands.replace("DNS:localhost", f"DNS:{host}"))


def write(reader: Reader, name: str, text: str) -> None:
    (reader.directory / name).write_text(text)


@story("README")
def readme(reader: Reader) -> None:
    reader.sh(reader.take("cargo run").replace("cargo run --release --", "lockstep"))
    reader.sh(reader.python("import pika"), "b'hello'")


@story("amqp10")
def amqp10(reader: Reader) -> None:
    reader.sh("lockstep serve")
    reader.sh(reader.python("from proton"), "hello")


@story("clustering")
def clustering(reader: Reader) -> None:
    reader.sh("export LOCKSTEP_NODE_TIMEOUT=1")
    reader.run("for n in 1 2 3")
    command, shown = reader.session("$ lockstep cluster")
    # Any of the nodes may lead.
    reader.until(command, *(re.sub(r"(:767\d +1) +\d", r"\1 …", line) for line in shown))
    reader.until("lockstep queues declare jobs", "Declared")
    reader.sh("for n in {1..10}; do lockstep publish jobs $n; done; lockstep vhosts add shop --replicas 1")

    # Only a bug makes an entry fail, so `tests/broker` goes further, with a binary that has one.
    reader.until("! " + reader.take("set-aside shop"), "no entry stops")

    [[lost]] = [it["voters"] for it in json.loads(reader.sh("lockstep replicas --json")) if it["vhost"] == "shop"]
    asked = 2 if lost == "n1" else 1
    reader.sh(f"kill %{lost[1]}; export LOCKSTEP_URL=http://127.0.0.1:1568{asked}")
    on_a_terminal = shlex.join(["script", "-qec", reader.take("cluster recover shop"), "/dev/null"])
    reader.until(f"echo yes | {on_a_terminal}", "Type yes", "serves again")

    reader.sh("kill $(jobs -pr); wait")
    command, shown = reader.session("$ lockstep recover")
    reader.sh(command, *(re.sub(r"(?<=entry )\d+|/srv", "…", line) for line in shown))


@story("compatibility")
def compatibility(reader: Reader) -> None:
    policy = {"vhost": "/", "name": "mirrored", "pattern": "", "definition": {"ha-mode": "all"}}
    reader.sh(f"rabbitmqctl() {{ echo '{json.dumps({'policies': [policy]})}' >$2; }}")
    reader.run("rabbitmqctl", "ha-mode")


@story("configuration")
def configuration(reader: Reader) -> None:
    for command in reader.take("serve --data-dir data").splitlines():
        reader.sh(f"{command}; stop; rm -r data", "/data")
    certify(reader, "mq1.example.com")
    write(reader, "lockstep.toml", reader.take("[peers]"))
    reader.sh("openssl rand -hex 32 >secret; lockstep config check lockstep.toml")
    write(reader, "lockstep.toml", 'amqp_adr = "127.0.0.1:5672"')
    command, shown = reader.session("$ lockstep config check")
    reader.sh(f"if {command}; then false; fi", *shown)


@story("events")
def events(reader: Reader) -> None:
    reader.sh("lockstep serve")
    reader.run("declare audit")
    reader.until("lockstep browse audit --json", "orders", "queue.created")
    reader.run("declare traces")
    reader.sh("lockstep publish orders traced")
    reader.until("lockstep browse traces", "traced")


@story("formats")
def formats(reader: Reader) -> None:
    reader.sh(f"git config --global safe.directory {ROOT}; cd {ROOT}; {reader.take('git grep')} cd -", "Cargo.toml")


@story("guarantees")
def guarantees(reader: Reader) -> None:
    reader.sh("lockstep serve")
    reader.sh(reader.python("basic_get", CHANNEL), "b'order 17'")


@story("http-api")
def http_api(reader: Reader) -> None:
    reader.sh("lockstep serve; lockstep queues declare jobs; lockstep publish jobs hello")
    reader.run("columns=", '"leader":"lockstep"', '"messages":1', '"name":"jobs"')
    reader.until(reader.take("lengths_age"), '"messages_details"', '"avg"', '"avg_rate"', '"samples"')


@story("limits")
def limits(reader: Reader) -> None:
    reader.run("--max-message-size")
    publish = f"{CONFIRMING}\nchannel.queue_declare('q', durable=True)\nchannel.basic_publish('', 'q', bytes(17 << 20))"
    reader.sh(shlex.join([sys.executable, "-c", publish]))


@story("links")
def links(reader: Reader) -> None:
    reader.sh("lockstep serve; elsewhere user password; there queues declare jobs; there queues declare orders")
    reader.sh("there publish jobs first")
    set_up, look, delete = reader.take("shovel move src-uri").splitlines()
    reader.sh(set_up)
    reader.until("lockstep browse jobs", "first")
    reader.sh(look, "move")
    reader.sh(f"lockstep backup backup\n{delete}\nlockstep restore backup --append; lockstep links", "paused")
    reader.run("links resume")
    reader.sh("there publish jobs resumed")
    reader.until("lockstep browse jobs", "resumed")

    reader.sh("lockstep queues declare orders; there publish orders second")
    reader.run("src-protocol=amqp10")
    reader.until("lockstep browse orders", "second")
    reader.sh("lockstep links delete shovel move-in; lockstep queues delete orders")

    reader.sh("for on in lockstep there; do $on exchanges declare events --type fanout; done")
    reader.sh("lockstep exchanges bind events jobs")
    reader.run("federation-upstream west")
    reader.until("there publish --exchange events key third; lockstep browse jobs", "third")

    # A queue that no shovel has been at.
    reader.sh("there queues delete orders; there queues declare orders; there publish orders fourth")
    set_up, promote = reader.take("mirror standby").splitlines()
    reader.sh(set_up)
    reader.until("lockstep browse orders", "fourth")
    reader.sh(f"{promote}\nlockstep consume orders", "fourth")


@story("logins")
def logins(reader: Reader) -> None:
    order, ldap = reader.take("auth_backends"), reader.take("[ldap]")
    for text in reader.take("[oauth2]"), ldap, order + ldap, reader.take("[auth_http]"):
        write(reader, "lockstep.toml", text)
        reader.sh("lockstep config check lockstep.toml")


@story("migrating")
def migrating(reader: Reader) -> None:
    taken = """listeners.tcp.default = 127.0.0.1:5672
        management.tcp.port = 15672
        management.tcp.ip = 127.0.0.1
        prometheus.tcp.port = 15692
        prometheus.tcp.ip = 127.0.0.1
        stream.listeners.tcp.1 = 5552
        mqtt.listeners.tcp.1 = 1883
        stomp.listeners.tcp.1 = 61613
        web_mqtt.tcp.port = 15675
        web_stomp.tcp.port = 15674
        default_user = admin
        default_pass = …
        max_message_size = 1048576
        vm_memory_high_watermark.absolute = 2GB
        disk_free_limit.absolute = 50MB
        log.console.level = info"""
    write(reader, "rabbitmq.conf", f"# RabbitMQ\n{taken}\nconsumer_timeout = 60000\n")
    command, shown = reader.session("$ lockstep config import")
    reader.sh(command, *shown)
    reader.sh("rm lockstep.*; mount -t tmpfs none /etc; cp hosts /etc; install -Dt /etc/rabbitmq rabbitmq.conf")
    reader.run("/etc/rabbitmq")
    # The source may be another Lockstep.
    reader.sh("elsewhere admin …; there queues declare jobs; there publish jobs hello")
    reader.run("--dry-run", "1 message")


@story("monitoring")
def monitoring(reader: Reader) -> None:
    reader.run("--metrics-addr", "rabbitmq_connections")


@story("mqtt")
def mqtt(reader: Reader) -> None:
    reader.sh("export LOCKSTEP_WEB_MQTT_ADDR=127.0.0.1:15675")
    reader.run("lockstep serve")
    reader.run("mosquitto_pub", "home/kitchen/temperature 21.5")
    reader.run("users add device")
    reader.sh("curl -u guest:guest http://127.0.0.1:15672/api/topic-permissions", "{client_id}")
    reader.run("policies set")
    reader.sh(reader.javascript("connectAsync", "import mqtt from 'mqtt';") + " &>page &")
    reader.until("lockstep publish --exchange amq.topic devices.panel.light on; cat page", "devices/panel/light on")
    reader.sh("lockstep queues", "mqtt-subscription-panel", "devices")


@story("operations")
def operations(reader: Reader) -> None:
    certify(reader, "mq1.example.com")
    reader.sh("""lockstep serve --https-addr 127.0.0.1:15671 --tls-cert node.pem --tls-key node.key
        echo … | lockstep users add admin --tags administrator; lockstep vhosts add shop
        for vhost in / shop; do lockstep users grant admin --vhost $vhost --configure . --write . --read .; done
        lockstep queues declare jobs; lockstep queues declare orders --vhost shop
        lockstep publish orders "order 1" --vhost shop; elsewhere admin …""")
    reader.run("lockstep status", "jobs")
    reader.run("export LOCKSTEP_URL")
    reader.sh("export LOCKSTEP_CA=ca.pem; lockstep queues", "jobs")
    reader.run("new-node")
    reader.sh("there browse orders --vhost shop", "order 1")
    reader.sh("lockstep queues delete orders --vhost shop")
    reader.run("--verify", "orders")
    for copy in "orders --vhost shop", "orders-monday --vhost shop", "orders --vhost drill":
        reader.sh(f"lockstep browse {copy}", "order 1")


@story("performance")
def performance(reader: Reader) -> None:
    """It is interrupted after its first report."""
    reader.sh(f"lockstep serve; exec {reader.take('lockstep perf').strip()} &>report &")
    reader.until("cat report", "sent", "received")
    reader.sh("kill $! || true; wait $!; cat report", "in all")


@story("queues")
def queues(reader: Reader) -> None:
    reader.sh("lockstep serve")
    reader.run("declare overflow")
    reader.until("lockstep browse overflow", "order 1")
    reader.run("policies set")
    reader.sh("lockstep queues declare orders.eu; lockstep queues", "orders.eu", "bounded")


@story("running")
def running(reader: Reader) -> None:
    reader.run("lockstep serve", "127.0.0.1:5672")
    reader.sh("lockstep queues declare jobs; for n in {1..5}; do lockstep publish jobs job-number-$n; done")
    # Only a checkpoint knows the queue of a damaged message, and a large message brings one about.
    reader.sh("seq 100000 | lockstep publish jobs")
    reader.until("(cd lockstep-data/group-1 && ls *.checkpoint && ! test manifest -ot *.checkpoint)")
    reader.sh("stop")
    for path in reader.directory.glob("lockstep-data/group-1/*"):
        path.write_bytes(path.read_bytes().replace(b"job-number-3", b"job-damage-3"))
    command, shown = reader.session("$ lockstep repair")
    reader.sh(command, *(line.replace("/srv", "…") for line in shown))


@story("scheduling")
def scheduling(reader: Reader) -> None:
    reader.sh("lockstep serve")
    reader.sh(reader.python('declare("reminders"', CONFIRMING))
    reader.sh("lockstep browse reminders --json", "call back")
    reader.sh(reader.python("x-delayed-message", CONFIRMING))
    reader.sh("curl -u guest:guest http://127.0.0.1:15672/api/exchanges/%2F/later", '"messages_delayed":1')
    reader.sh(reader.python("x-deduplication-window", CONFIRMING))
    assert reader.sh("lockstep browse payments").count("pay 10") == 1
    reader.sh(reader.python("tx_select", CONFIRMING) + " &")
    reader.until("lockstep browse receipts", "pay 10")
    take_three = "print([channel.basic_get('events')[2] for _ in range(3)])"
    reader.sh(reader.python("x-group-id", CONFIRMING, take_three), "[b'open', b'open', None]")
    reader.sh(reader.python("x-delayed-retry-min", CONFIRMING, "print(next(channel.consume('mail')))"), "hello")
    redriving(reader)


def redriving(reader: Reader) -> None:
    def ids(queue: str) -> list[str]:
        return [message["id"] for message in json.loads(reader.sh(f"lockstep browse {queue} --json"))]

    def let_two_expire() -> None:
        order = "'order 4711' --property expiration=0 --property message_id=7f3a --header total=250"
        reader.sh(f"lockstep purge mail; lockstep publish mail {order}; lockstep publish mail {order}")
        reader.until("lockstep browse dead", "order 4711", "order 4711")

    reader.sh("""lockstep queues declare other; lockstep queues declare dead; lockstep exchanges bind amq.fanout dead
        lockstep queues delete mail; lockstep queues declare mail --arg x-dead-letter-exchange=amq.fanout""")
    browse, every, waiting, two, undelay, delete = reader.take("--state delayed").splitlines()
    let_two_expire()
    reader.sh(f"{every}\n{waiting}")
    assert len(ids("mail")) == 2
    let_two_expire()
    first, second = ids("dead")
    reader.sh(two.replace("1042-57", first).replace("1042-903", second))
    assert len(ids("mail")) == 2
    reader.sh(f"lockstep purge mail; lockstep publish mail later --header x-delay=3600000\n{browse}", "later")
    reader.sh(undelay.replace("1042-57", *ids("mail --state delayed")))
    reader.sh(delete.replace("1042-57", *ids("mail --state ready")))
    assert not ids("mail")

    let_two_expire()
    reader.run("--summary", "expired", "order 4711")
    reader.sh("cat found", "7f3a")
    assert len(ids("mail")) == 2


@story("security")
def security(reader: Reader) -> None:
    reader.run("--admin-user admin")
    reader.run("users add billing", typed="a secret")
    reader.run("users limit")
    reader.sh("lockstep users", "billing")
    write(reader, "admin.json", reader.take('"users"'))
    reader.sh("lockstep serve --data-dir new-data --definitions admin.json")
    reader.sh("LOCKSTEP_PASSWORD='a new one' lockstep vhosts", "shop")
    reader.run("openssl req")
    reader.run("--tls-cert")
    reader.sh("lockstep vhosts --url https://guest:guest@localhost:15671 --ca ca.pem", "/")
    reader.run("--proxy-from")


@story("selectors")
def selectors(reader: Reader) -> None:
    reader.sh("""lockstep serve; lockstep queues declare orders
        for total in 50 250; do lockstep publish orders "for $total" --header region=eu --header total=$total; done""")
    handle = "def handle(channel, delivery, properties, body): print(body); channel.stop_consuming()"
    output = reader.sh(reader.python("x-selector", f"{CHANNEL}\n{handle}", "channel.start_consuming()"), "for 250")
    assert "for 50" not in output


@story("stomp")
def stomp(reader: Reader) -> None:
    reader.sh("export LOCKSTEP_WEB_STOMP_ADDR=127.0.0.1:15674")
    reader.run("lockstep serve")
    reader.sh(reader.python("import queue, stomp"), "order 1")
    reader.run("users add ann")
    browser = "import * as StompJs from '@stomp/stompjs'; import { WebSocket } from 'ws'; global.WebSocket = WebSocket;"
    reader.sh(reader.javascript("StompJs.Client", browser) + " &>page &")
    reader.until("lockstep publish --exchange amq.topic news.today headline; cat page", "headline")


@story("streams")
def streams(reader: Reader) -> None:
    reader.run("lockstep serve")
    reader.run("declare orders", "order 1", "order 2")
    # Each of these two gives up after a second, which a busy machine may need.
    for piece in "inactivity_timeout", "from rstream":
        reader.until(reader.python(piece), "0 b'order 1'", "1 b'order 2'")
    reader.sh(reader.python("invoicing", CHANNEL) + " &")
    reader.until("lockstep browse invoices", "invoice for order 1", "invoice for order 2")
    reader.run("policies set")
    reader.sh("lockstep queues", "orders", "week")
    reader.run("declare prices")
    reader.sh("lockstep streams", "prices")
