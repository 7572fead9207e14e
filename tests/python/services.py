"""The servers around a broker in these tests: HTTP services, OpenLDAP and HAProxy, all on the loopback interface."""

import shutil
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from nodes import eventually

Answer = Callable[[str, dict[str, str]], str]


@contextmanager
def http_service(answer: Answer) -> Iterator[str]:
    """Answers each path and form with a text, or with 500 if `answer` raises. Yields its URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            url = urlsplit(self.path)
            form = url.query or self.rfile.read(int(self.headers.get("content-length", 0))).decode()
            try:
                status, body = 200, answer(url.path, dict(parse_qsl(form, keep_blank_values=True))).encode()
            except ConnectionError:
                status, body = 500, b"allow"
            self.send_response(status)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def connect(address: str, source: str = "127.0.0.1") -> socket.socket:
    host, _, port = address.partition(":")
    return socket.create_connection((host, int(port)), timeout=30, source_address=(source, 0))


@contextmanager
def server(address: str, program: str, *arguments: object) -> Iterator[subprocess.Popen]:
    command = [shutil.which(program, path="/usr/sbin:/usr/bin") or program, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            eventually(program, lambda: connect(address)).close()
            yield process
        finally:
            process.kill()


def certify(directory: Path) -> None:
    """Writes ca.pem, and a certificate for localhost as server.pem and server.key."""
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    authority = f"{request} -subj /CN=ca -keyout ca.key -out ca.pem"
    own = f"{request} -subj /CN=server -CA ca.pem -CAkey ca.key -keyout server.key -out server.pem"
    own += " -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:localhost"
    for command in authority, own:
        subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)


@contextmanager
def openldap(directory: Path, plain: str, secure: str, entries: str) -> Iterator[subprocess.Popen]:
    """Serves dc=test, and takes passwords only over TLS."""
    certify(directory)
    (directory / "entries.ldif").write_text(entries)
    (config := directory / "slapd.conf").write_text(f"""\
include /etc/ldap/schema/core.schema
include /etc/ldap/schema/cosine.schema
modulepath /usr/lib/ldap
moduleload back_mdb
allow bind_anon_dn
security simple_bind=1
TLSCertificateFile {directory}/server.pem
TLSCertificateKeyFile {directory}/server.key
database mdb
suffix dc=test
directory {directory}
""")
    subprocess.run(["/usr/sbin/slapadd", "-f", config, "-l", directory / "entries.ldif"], check=True)
    with server(secure, "slapd", "-d", 0, "-f", config, "-h", f"ldap://{plain} ldaps://{secure}") as process:
        yield process
