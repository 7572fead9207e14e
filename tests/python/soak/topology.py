"""The ways that messages take, one for each feature."""

from dataclasses import dataclass, field

from nodes import Node

HOSTS = ["/", "far", "lone"]


@dataclass(frozen=True)
class Flow:
    """Its messages are published with its name as the key, and have to reach each of `sinks`: by default its queue."""

    name: str
    exchange: str = ""
    sinks: tuple[str, ...] = ()
    host: str = "/"
    sink_host: str = "/"
    properties: dict = field(default_factory=dict)
    padding: int = 100


FLOWS = [
    Flow("plain"),
    Flow("large", padding=100_000),
    Flow("ranked", properties={"priority": 3}),
    Flow("fanned", "amq.fanout", ("left", "right")),
    Flow("topic.key", "front", ("by-topic",)),
    Flow("matched", "amq.headers", properties={"headers": {"colour": "red"}}),
    Flow("hashed", "hash"),
    Flow("astray", "front", ("alternate",)),
    Flow("expiring", sinks=("expired",), properties={"expiration": "200"}),
    Flow("failing", sinks=("failed",)),
    Flow("delayed", properties={"headers": {"x-delay": 500}}),
    Flow("postponed", "later", properties={"headers": {"x-delay": 500}}),
    Flow("grouped", properties={"headers": {"x-group-id": "one"}}),
    Flow("repeated", sinks=("processed",)),
    Flow("shovel-in", sinks=("shovel-out",), sink_host="far"),
    Flow("federated", "events", host="far"),
    Flow("relayed", host="lone", sink_host="lone"),
]
AMQP_10, MQTT, STOMP, STREAM = map(Flow, ["amqp10", "mqtt", "stomp", "stream"])
EVERY_FLOW = [*FLOWS, AMQP_10, MQTT, STOMP, STREAM]


def dying_into(queue: str) -> dict:
    return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}


ARGUMENTS = {
    "plain": {"x-queue-type": "quorum", "x-delivery-limit": -1},
    "ranked": {"x-max-priority": 5, "x-single-active-consumer": True},
    "expiring": dying_into("expired"),
    "failing": {"x-delayed-retry-min": 100, "x-delivery-limit": 1, **dying_into("failed")},
    "repeated": {"x-deduplication-window": 120_000},
    "stream": {"x-queue-type": "stream"},
    "load": {"x-max-length": 10_000},
}


def sinks(flow: Flow) -> list[tuple[str, str]]:
    return [(flow.sink_host, queue) for queue in flow.sinks or [flow.name]]


def definitions(nodes: list[Node]) -> dict:
    def exchange(name: str, kind: str, arguments: dict, host: str = "/") -> dict:
        return {"vhost": host, "name": name, "type": kind, "durable": True, "arguments": arguments}

    def binding(source: str, destination: str, key: str, kind: str = "queue", **arguments: str) -> dict:
        ends = {"source": source, "destination": destination, "destination_type": kind}
        return {"vhost": "/", "routing_key": key, "arguments": arguments, **ends}

    def link(component: str, value: dict, host: str = "/") -> dict:
        return {"vhost": host, "component": component, "name": component, "value": {"reconnect-delay": 1, **value}}

    here, far = ([f"{node.url}/{host}" for node in nodes] for host in ["%2F", "far"])
    queues = {sink for flow in [*FLOWS, AMQP_10, STOMP, STREAM] for sink in sinks(flow)}
    queues |= {("/", name) for name in [*ARGUMENTS, "shovel-in", "requests"]}
    federation = {"pattern": "^events$", "apply-to": "exchanges", "definition": {"federation-upstream-set": "all"}}
    return {
        "vhosts": [{"name": "far"}, {"name": "lone", "replicas": 1}],
        "permissions": [{"user": "guest", "vhost": it, "configure": ".*", "write": ".*", "read": ".*"} for it in HOSTS],
        "queues": [
            {"vhost": host, "name": name, "durable": True, "arguments": ARGUMENTS.get(name, {})}
            for host, name in sorted(queues)
        ],
        "exchanges": [
            exchange("front", "topic", {"alternate-exchange": "rest"}),
            exchange("rest", "fanout", {}),
            exchange("hash", "x-consistent-hash", {}),
            exchange("later", "x-delayed-message", {"x-delayed-type": "direct"}),
            exchange("events", "direct", {}),
            exchange("events", "direct", {}, "far"),
        ],
        "bindings": [
            binding("amq.fanout", "left", ""),
            binding("amq.fanout", "right", ""),
            binding("front", "amq.topic", "topic.#", "exchange"),
            binding("amq.topic", "by-topic", "*.key"),
            binding("amq.headers", "matched", "", colour="red"),
            binding("hash", "hashed", "1"),
            binding("rest", "alternate", ""),
            binding("later", "postponed", "postponed"),
            binding("events", "federated", "federated"),
        ],
        "policies": [{"vhost": "/", "name": "federated", **federation}],
        "parameters": [
            link("shovel", {"src-uri": here, "src-queue": "shovel-in", "dest-uri": far, "dest-queue": "shovel-out"}),
            link("federation-upstream", {"uri": far}),
            link("mirror", {"src-uri": here, "src-queue": "large", "dest-queue": "copy"}, "far"),
        ],
    }
