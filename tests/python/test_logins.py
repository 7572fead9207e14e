"""Logins through OAuth 2, LDAP and an HTTP service, and from behind a proxy."""

import base64
import hmac
import json
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.error import HTTPError

import jwt
import pika
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from pika.exceptions import AMQPConnectionError, ChannelClosedByBroker, ConnectionClosedByBroker
from proton import Delivery, Message

from client import Client
from nodes import BINARY, Node, eventually, free_addresses, running
from services import connect, http_service, openldap, server

ALL = "mq.configure:*/* mq.write:*/* mq.read:*/*"
RSA_KEY = rsa.generate_private_key(65537, 2048)


def log_in(node: Node, user: str, password: str, virtual_host: str = "/") -> pika.BlockingConnection:
    host, _, port = node.amqp.partition(":")
    credentials = pika.PlainCredentials(user, password)
    return pika.BlockingConnection(pika.ConnectionParameters(host, int(port), virtual_host, credentials))


def refusal(node: Node, user: str, password: str, virtual_host: str = "/") -> str:
    with pytest.raises(AMQPConnectionError) as refused:
        log_in(node, user, password, virtual_host)
    return repr(refused.value).replace("\\", "")


def may(connection: pika.BlockingConnection, act: Callable[..., object]) -> bool:
    channel = connection.channel()
    channel.confirm_delivery()
    try:
        act(channel)
    except ChannelClosedByBroker as closed:
        assert closed.reply_code == 403
    return channel.is_open


def basic(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


class Issuer:
    def __init__(self) -> None:
        self.url, self.keys = "", {"first": (RSA_KEY, "RS256")}

    def answer(self, path: str, _: dict[str, str]) -> str:
        if path == "/.well-known/openid-configuration":
            return json.dumps({"jwks_uri": f"{self.url}/keys"})
        public = {
            kid: jwt.get_algorithm_by_name(it[1]).to_jwk(it[0].public_key(), True) for kid, it in self.keys.items()
        }
        return json.dumps({"keys": [{**key, "kid": kid} for kid, key in public.items()]})

    def token(self, scope: str = ALL, kid: str = "first", lasts: float = 600, **claims: object) -> str:
        claims = {
            "sub": "ann",
            "aud": ["mq"],
            "iss": self.url,
            "exp": int(time.time() + lasts),
            "scope": scope,
        } | claims
        key, algorithm = self.keys[kid]
        return jwt.encode({name: value for name, value in claims.items() if value}, key, algorithm, {"kid": kid})


@pytest.fixture(scope="module")
def issuer() -> Iterator[Issuer]:
    issuer = Issuer()
    with http_service(issuer.answer) as issuer.url:
        yield issuer


@pytest.fixture(scope="module")
def nodes(issuer: Issuer, tmp_path_factory: pytest.TempPathFactory) -> Iterator[list[Node]]:
    config = f"""
[oauth2]
resource_server_id = "mq"
issuer = "{issuer.url}"
additional_scopes_key = ["realm.roles"]
scope_aliases.admins = "mq.tag:administrator mq.read:*/*"
"""
    with running(tmp_path_factory.mktemp("oauth"), config, 3) as nodes:
        yield nodes


def test_a_token_gives_the_rights_of_its_scopes_on_any_node_and_over_both_protocols(
    issuer: Issuer, nodes: list[Node]
) -> None:
    nodes[0].call("PUT", "api/vhosts/small", {"replicas": 1})
    scopes = "mq.configure:small/{sub}-* mq.read:small/* mq.write:small/amq.topic/orders.* mq.write:small/amq.default"
    for node in nodes:
        with log_in(node, "", issuer.token(scopes), "small") as connection:
            assert may(connection, lambda channel: channel.queue_declare("ann-jobs"))
            assert not may(connection, lambda channel: channel.queue_declare("bob-jobs"))
            assert may(connection, lambda channel: channel.basic_publish("amq.topic", "orders.new", b""))
            assert not may(connection, lambda channel: channel.basic_publish("amq.topic", "invoices", b""))
            assert not may(connection, lambda channel: channel.basic_publish("amq.fanout", "", b""))
        assert "access to vhost '/' refused for user 'ann'" in refusal(node, "", issuer.token(scopes))
    client = Client(f"amqp://{nodes[1].amqp}", user="any", password=issuer.token())
    assert client.send("jobs", Message("hello")) == [Delivery.ACCEPTED]
    client.connection.close()


def test_a_bearer_token_has_its_tags_and_never_the_name_of_an_internal_user(issuer: Issuer, nodes: list[Node]) -> None:
    administrator = f"Bearer {issuer.token('', realm={'roles': ['admins']})}"
    assert json.loads(nodes[0].call("GET", "api/whoami", login=administrator))["tags"] == ["administrator"]
    with pytest.raises(HTTPError, match="401"):
        nodes[0].call("GET", "api/whoami", login=f"Bearer {issuer.token('mq.tag:management', sub='guest')}")
    policymaker = f"Bearer {issuer.token('mq.tag:policymaker mq.read:*/none')}"
    shovel = {"value": {"src-uri": "amqp://", "src-queue": "a", "dest-uri": "amqp://", "dest-queue": "b"}}
    for path, body in [("users/x", {"password": "x"}), ("queues/%2F/q", {}), ("parameters/shovel/%2F/s", shovel)]:
        with pytest.raises(HTTPError, match="401"):
            nodes[0].call("PUT", f"api/{path}", body, login=policymaker)


def test_a_bad_token_is_refused_with_its_cause_and_never_logged(issuer: Issuer, nodes: list[Node]) -> None:
    def encoded(part: bytes) -> str:
        return base64.urlsafe_b64encode(part).decode().rstrip("=")

    _, claims, signature = issuer.token().split(".")
    public = RSA_KEY.public_key().public_bytes(Encoding.DER, PublicFormat.PKCS1)
    confused = f"""{encoded(b'{"alg":"HS256","kid":"first"}')}.{claims}"""
    causes = {
        issuer.token(lasts=-1): "it has expired",
        issuer.token(exp=None): "no valid claim 'exp'",
        issuer.token(nbf=int(time.time()) + 3600): "not valid yet",
        issuer.token(aud="other"): "its audience is not 'mq'",
        issuer.token(aud=None): "no valid claim 'aud'",
        issuer.token(iss="https://other.test"): "from another issuer",
        issuer.token(sub=None): "names no user",
        issuer.token(padding="x" * 23_000): "larger than the limit",
        issuer.token(sub="bob").rpartition(".")[0] + f".{signature}": "its signature is wrong",
        f"""{encoded(b'{"alg":"none","kid":"first"}')}.{claims}.""": "no known algorithm",
        f"{confused}.{encoded(hmac.digest(public, confused.encode(), 'sha256'))}": "HS256 is not allowed for its key",
        jwt.encode({}, RSA_KEY, "RS256", {"kid": "other"}): "its key is not known",
        "eyJ.broken": "malformed",
    }
    for token, cause in causes.items():
        assert cause in refusal(nodes[0], "", token)
    log_in(nodes[0], "", issuer.token(lasts=500)).close()
    assert "eyJ" not in nodes[0].log()


def test_a_new_key_is_fetched_and_a_withdrawn_one_is_forgotten_with_it(issuer: Issuer, nodes: list[Node]) -> None:
    before, old = issuer.keys, issuer.token()
    log_in(nodes[2], "", old).close()
    issuer.keys = {
        "second": (ec.generate_private_key(ec.SECP256R1()), "ES256"),
        "third": (ed25519.Ed25519PrivateKey.generate(), "EdDSA"),
    }
    for kid in issuer.keys:
        eventually(
            "the key",
            lambda kid=kid: nodes[2].call(
                "GET", "api/whoami", login=f"Bearer {issuer.token('mq.tag:management', kid)}"
            ),
        )
    assert "its key is not known" in refusal(nodes[2], "", old)
    issuer.keys = before
    login = f"Bearer {issuer.token('mq.tag:management')}"
    eventually("the first key again", lambda: nodes[2].call("GET", "api/whoami", login=login))


def test_a_connection_ends_with_its_token_unless_that_is_renewed(issuer: Issuer, nodes: list[Node]) -> None:
    for node in nodes[1:]:
        log_in(node, "", issuer.token()).close()
    renewed, expiring, changed = (log_in(nodes[1], "", issuer.token(lasts=lasts)) for lasts in (4, 4, 600))
    renewed.update_secret(issuer.token("mq.configure:*/new"), "renewal")
    client = Client(f"amqp://{nodes[2].amqp}", user="any", password=issuer.token(lasts=4))
    assert client.manage("PUT", "/auth/tokens", issuer.token("mq.configure:*/new").encode()) == (204, None)
    with pytest.raises(ConnectionClosedByBroker, match="530.*not a token of the same user"):
        changed.update_secret(issuer.token(sub="bob"), "renewal")
    with pytest.raises(ConnectionClosedByBroker, match="320.*the token has expired"):
        expiring.sleep(60)
    assert may(renewed, lambda channel: channel.queue_declare("new"))
    assert not may(renewed, lambda channel: channel.queue_declare("other"))
    renewed.close()
    assert [client.manage("DELETE", f"/queues/{name}")[0] for name in ("new", "other")] == [200, 403]
    client.connection.close()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_signing_key_is_read_from_a_file_however_it_was_saved(tmp_path: Path, encoding: str) -> None:
    public = RSA_KEY.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()
    (tmp_path / "key.pem").write_text(f"\n{public}\n", encoding, newline="\r\n")
    with running(tmp_path, '[oauth2]\nresource_server_id = "mq"\nsigning_keys.first = "key.pem"') as [node]:
        log_in(node, "", Issuer().token()).close()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ('[oauth2]\nresource_server_id = "mq"\nissuer = "http://sso.test"', "'issuer' has to use https"),
        ('[oauth2]\nresource_server_id = "mq"\nisuer = "https://sso.test"', 'unknown key "oauth2.isuer"'),
        ('auth_backends = ["ldap"]', "needs the section [ldap]"),
        ('[ldap]\nservers = ["ldap://localhost"]\nbind_dn = "cn=a"', "goes together with a password"),
    ],
)
def test_a_back_end_that_is_set_up_wrongly_is_refused(tmp_path: Path, config: str, cause: str) -> None:
    (path := tmp_path / "lockstep.toml").write_text(config)
    checked = subprocess.run([BINARY, "config", "check", path], capture_output=True, text=True, check=False)
    assert checked.returncode == 1 and cause in checked.stderr


def entry(name: str, kind: str, *more: str) -> str:
    attribute, _, value = name.removesuffix(",dc=test").partition("=")
    return "\n".join([f"dn: {name}", f"objectClass: {kind}", f"{attribute}: {value.replace(chr(92), '')}", *more, "\n"])


DIRECTORY = "".join(
    [
        "dn: dc=test\nobjectClass: dcObject\nobjectClass: organization\ndc: test\no: test\n\n",
        *(entry(f"cn={it},dc=test", "person", "sn: x", "userPassword: secret") for it in ("ann", "bob", r"a\,(*)")),
        entry("cn=team,dc=test", "groupOfNames", "member: cn=ann,dc=test"),
        entry("cn=admins,dc=test", "groupOfNames", "member: cn=team,dc=test"),
    ]
)
GROUPS = """
group_lookup_base = "dc=test"
nested_groups = true
[[ldap.groups]]
permissions = [{ vhost = "/", configure = "^{username}$" }]
[[ldap.groups]]
dn = "CN=Admins, DC=test"
tags = ["administrator"]
permissions = [{ vhost = "*", configure = ".*", write = ".*", read = ".*" }]
"""


@pytest.mark.parametrize("is_looked_up", [False, True])
def test_ldap_users_have_the_rights_of_their_groups_until_the_server_is_down(
    tmp_path: Path, is_looked_up: bool
) -> None:
    plain, secure = free_addresses(2)
    (tmp_path / "password").write_text("secret\r\n")
    by_pattern = f'servers = ["ldap://127.0.0.1:1", "ldaps://{secure}"]\nuser_dn_pattern = "cn=${{username}},dc=test"'
    by_lookup = f'servers = ["ldap://{plain}"]\nstarttls = true\ndn_lookup_base = "dc=test"\ndn_lookup_attribute = "cn"'
    by_lookup += '\nbind_dn = "cn=bob,dc=test"\nbind_password_file = "password"'
    section = (by_lookup if is_looked_up else by_pattern).replace("127.0.0.1", "localhost")
    config = f'auth_backends = ["ldap", "internal"]\nauth_cache_ttl = 600\n[ldap]\nca = "ca.pem"\n{section}{GROUPS}'
    with openldap(tmp_path, plain, secure, DIRECTORY) as slapd, running(tmp_path, config) as [node]:
        assert json.loads(node.call("GET", "api/whoami", login=basic("ann", "secret")))["tags"] == ["administrator"]
        assert json.loads(node.call("GET", "api/whoami", login=basic("ANN ", "secret")))["name"] == "ann"
        with log_in(node, "a,(*)", "secret") as connection:
            assert may(connection, lambda channel: channel.queue_declare("a,(*)"))
            assert not may(connection, lambda channel: channel.queue_declare("ann"))
        for user, password in [("ann", "wrong"), ("ann", ""), ("an*", "secret"), ("ann)(cn=*", "secret")]:
            assert "the user name or password is wrong" in refusal(node, user, password)

        slapd.kill()
        slapd.wait()
        assert "the ldap back end is unavailable" in refusal(node, "bob", "secret")
        for user, password in [("ann", "secret"), ("guest", "guest")]:
            log_in(node, user, password).close()
        assert "secret" not in node.log()


def test_an_http_service_decides_on_each_access_and_allows_nothing_while_it_fails(tmp_path: Path) -> None:
    asked, is_down = [], False

    def answer(path: str, form: dict[str, str]) -> str:
        asked.append(path)
        if is_down:
            raise ConnectionError
        if path == "/user":
            return "allow management" if form == {"username": "a&b", "password": "x y"} else "deny"
        subject = form[{"/vhost": "ip", "/resource": "name", "/topic": "routing_key"}[path]]
        return "deny" if "closed" in subject or subject == "#" or form["tags"] != "management" else "allow"

    with http_service(answer) as url:
        paths = "".join(f'{it}_path = "{url}/{it}"\n' for it in ("user", "vhost", "resource", "topic"))
        with running(tmp_path, f"auth_cache_ttl = 600\n[auth_http]\n{paths}") as [node]:
            assert "the user name or password is wrong" in refusal(node, "a&b", "wrong")
            connection = log_in(node, "a&b", "x y")
            assert not may(connection, lambda channel: channel.queue_declare("closed"))
            assert not may(connection, lambda channel: channel.basic_publish("amq.topic", "closed", b""))
            for _ in range(3):
                assert may(connection, lambda channel: channel.basic_publish("amq.direct", "closed", b""))
            assert asked == ["/user", "/user", "/vhost", "/resource", "/resource", "/topic", "/resource"]

            assert not may(connection, lambda channel: channel.exchange_bind("amq.topic", "amq.fanout"))

            is_down = True
            assert "the http back end is unavailable" in refusal(node, "other", "x")
            with pytest.raises(ChannelClosedByBroker, match="the http back end is unavailable"):
                connection.channel().queue_declare("new")
            log_in(node, "guest", "guest").close()


def test_haproxy_names_its_clients_on_every_port_and_nobody_else_can(tmp_path: Path) -> None:
    with running(tmp_path, 'proxy_from = ["127.0.0.8/30"]') as [node]:
        fronts = free_addresses(3)
        backs = [f"{node.amqp} send-proxy", f"{node.amqp} send-proxy-v2", f"{node.http} send-proxy-v2"]
        sections = (
            f"listen {hash(it)}\n bind {it}\n server s {to} source 127.0.0.9\n"
            for it, to in zip(fronts, backs, strict=True)
        )
        timeouts = "".join(f" timeout {it} 60s\n" for it in ("connect", "client", "server"))
        (config := tmp_path / "haproxy.cfg").write_text(f"global\n maxconn 20\ndefaults\n{timeouts}{''.join(sections)}")
        with server(fronts[2], "haproxy", "-db", "-f", config):
            node.http = fronts[2]
            for front in fronts[:2]:
                with pika.BlockingConnection(pika.URLParameters(f"amqp://{front}")):
                    names = [it["name"] for it in json.loads(node.call("GET", "api/connections"))]
                    assert any(name.startswith("127.0.0.1:") and name.endswith(front) for name in names)

        far = b"PROXY TCP4 192.0.2.7 192.0.2.1 1000 5672\r\n"
        version_2 = b"\r\n\r\n\0\r\nQUIT\n"
        headers = {
            b"": "is missing",
            b"PROXY TCP4 nonsense\r\n": "is malformed",
            b"PROXY " + b"x" * 200: "is malformed",
            version_2 + b"\x21\x11\xff\xff": "is larger than the limit",
            version_2 + b"\x21\x11\x00\x01x": "is malformed",
        }
        for header, cause in headers.items():
            with connect(node.amqp, "127.0.0.9") as socket:
                socket.sendall(header + b"AMQP\0\0\x09\x01")
                line = f":{socket.getsockname()[1]}: its PROXY header {cause}"
                eventually("the refusal", lambda line=line: line in node.log())
        with connect(node.amqp, "127.0.0.9") as proxied, connect(node.amqp, "127.0.0.12") as direct:
            for socket in proxied, direct:
                socket.sendall(far + b"AMQP\0\0\x09\x01")
            assert (proxied.recv(1), direct.recv(4)) == (b"\x01", b"AMQP")


def test_a_client_whose_proxy_gives_no_address_is_not_local(tmp_path: Path) -> None:
    with running(tmp_path, 'proxy_from = ["127.0.0.9"]') as [node], connect(node.http, "127.0.0.9") as socket:
        request = f"GET /api/whoami HTTP/1.1\r\nHost: x\r\nAuthorization: {basic('guest', 'guest')}\r\n\r\n"
        socket.sendall(f"PROXY UNKNOWN\r\n{request}".encode())
        assert socket.recv(12) == b"HTTP/1.1 401"
