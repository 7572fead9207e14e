"""The fenced blocks of the manual, and a shell in which to follow a page."""

import os
import re
import shlex
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from nodes import BINARY, PATIENCE, eventually

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
FENCED = re.compile(r"^ *(```+|~~~+) *(\w*)[^\n]*\n(.*?)^ *\1", re.MULTILINE | re.DOTALL)

HOSTS = """127.0.0.1 localhost lockstep mq1.example.com
127.0.0.2 old-host west-host primary rabbit new-node
"""

# A page leaves `lockstep serve` running in one terminal, and goes on in another. Here that command ends the node before
# it, and returns once its own is ready. `elsewhere` starts a node on the second host, with that user and password.
PROFILE = """
set -eo pipefail
ip link set lo up
mount --bind hosts /etc/hosts
ready() { until curl -sf -o /dev/null http://$1:15672/health/ready; do kill -0 $!; sleep 0.02; done; }
stop() { if [[ $node ]]; then kill $node; wait $node; node=; fi; }
lockstep() {
    if [[ $1 != serve ]]; then command lockstep "$@"
    elif [[ $BASHPID != $$ ]]; then exec lockstep "$@"
    else stop; lockstep "$@" & node=$!; ready 127.0.0.1
    fi
}
elsewhere() {
    LOCKSTEP_ADMIN_PASSWORD=$2 lockstep serve --admin-user $1 --data-dir elsewhere \\
        --amqp-addr 127.0.0.2:5672 --http-addr 127.0.0.2:15672 &
    ready 127.0.0.2
    other_url=http://$1@127.0.0.2:15672 other_password=$2
}
there() { LOCKSTEP_URL=$other_url LOCKSTEP_PASSWORD=$other_password lockstep "$@"; }
"""


class Block(NamedTuple):
    language: str
    text: str


def blocks(page: str) -> list[Block]:
    return [Block(language, textwrap.dedent(text)) for _, language, text in FENCED.findall(PAGES[page].read_text())]


def shows(output: str, *lines: str) -> bool:
    """Whether it has these in order, however they are spaced. An ellipsis stands for any text."""
    pattern = "…".join(" ".join(line.split()) for line in lines)
    return re.search(".*".join(map(re.escape, pattern.split("…"))), " ".join(output.split())) is not None


class Reader:
    """Follows a page in one shell. A block is named by a piece of its text, and a command that fails ends the test."""

    def __init__(self, unread: list[Block], directory: Path, shell: subprocess.Popen) -> None:
        self.unread, self.directory, self.shell, self.steps = unread, directory, shell, 0

    def take(self, piece: str) -> str:
        found = [block for block in self.unread if piece in block.text]
        assert found, f"no block is left that has {piece!r}"
        self.unread.remove(found[0])
        return found[0].text

    def sh(self, script: str, *expected: str, typed: str = "") -> str:
        self.steps += 1
        step = self.directory / f"step-{self.steps}"
        step.write_text(script)
        print(f"source {step.name} <<<{shlex.quote(typed)} &>{step.name}.out; echo", file=self.shell.stdin, flush=True)
        succeeded, output = self.shell.stdout.readline(), step.with_suffix(".out").read_text()
        assert succeeded, f"{script}\nfailed:\n{output}"
        assert shows(output, *expected), f"{script}\ndid not print {expected}:\n{output}"
        return output

    def run(self, piece: str, *expected: str, typed: str = "") -> str:
        return self.sh(self.take(piece), *expected, typed=typed)

    def until(self, command: str, *expected: str) -> None:
        """Repeats a command until it succeeds and prints this."""
        attempt = f"if {command.strip()}\nthen echo succeeded; fi"
        eventually(f"{expected} from {command}", lambda: shows(self.sh(attempt), *expected, "succeeded"))

    def session(self, piece: str) -> tuple[str, list[str]]:
        """The command of a `console` block, and the output that it shows."""
        command, *shown = self.take(piece).splitlines()
        return command.removeprefix("$ "), shown

    def python(self, piece: str, before: str = "", after: str = "") -> str:
        """The command that runs a block between two pieces of code."""
        return shlex.join([sys.executable, "-c", f"{before}\n{self.take(piece)}\n{after}"])

    def javascript(self, piece: str, before: str) -> str:
        return shlex.join(["node", "--input-type=module", "-e", f"{before}\n{self.take(piece)}"])


@contextmanager
def reading(unread: list[Block], directory: Path) -> Iterator[Reader]:
    """The shell has only a loopback interface, and a time limit. All that it has started ends with it."""
    (directory / "hosts").write_text(HOSTS)
    (directory / "node_modules").symlink_to(ROOT / "tests/javascript/node_modules")
    (programs := directory / "bin").mkdir()
    (programs / "lockstep").symlink_to(Path(BINARY).resolve())
    with subprocess.Popen(
        ["unshare", "--net", "--mount-proc", "--pid", "--kill-child", "timeout", str(2 * PATIENCE), "bash"],
        cwd=directory,
        env={"PATH": f"{programs}:{os.environ['PATH']}", "HOME": str(directory), "LANG": "C.UTF-8"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as shell:
        try:
            (reader := Reader(unread, directory, shell)).sh(PROFILE)
            yield reader
        finally:
            shell.kill()
