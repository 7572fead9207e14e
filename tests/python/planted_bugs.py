"""Plants a bug for each promise of docs/guarantees.md, and shows that the simulator's search finds each.

    python3 tests/python/planted_bugs.py [NAME...]

The bugs go into a copy of the source under target/, which is built once. Each is switched on by a variable.
"""

import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
COPY = ROOT / "target" / "planted"
SEEDS = 4000
MACHINE = "protocol/src/machine"
RAFT = "actors/src/replication/raft"


@dataclass(frozen=True)
class Bug:
    name: str
    path: str
    right: str
    # BUG stands for whether this one is switched on.
    wrong: str


BUGS = [
    Bug("unsynced-confirm", "storage/src/backend.rs", "self.0.file.sync()?;", "if !BUG { self.0.file.sync()?; }"),
    Bug(
        "unsynced-journal",
        "storage/src/journal.rs",
        "file.sync().at(&self.path)?;",
        "if !BUG { file.sync().at(&self.path)?; }",
    ),
    Bug("merged-outcomes", "actors/src/channel/outbox.rs", "*is_taken == same", "*is_taken == same || BUG"),
    Bug(
        "repeated-proposal",
        f"{MACHINE}/mod.rs",
        "proposer.applied.take(origin.number)",
        "(proposer.applied.take(origin.number) || BUG && proposer.applied.last() >= origin.number)",
    ),
    Bug(
        "overtaken-deferral",
        f"{RAFT}/backlog.rs",
        "self.held.push_front(pending));",
        "if BUG { self.held.push_back(pending) } else { self.held.push_front(pending) });",
    ),
    Bug(
        "reused-epoch",
        "actors/src/channel/requests.rs",
        "Epoch(self.client.context.platform.uuid())",
        "Epoch(if BUG { uuid::Uuid::from_u128(self.outlet.channel_id.0.into()) }"
        " else { self.client.context.platform.uuid() })",
    ),
    Bug(
        "torn-transaction",
        f"{MACHINE}/host/publish.rs",
        "self.sessions.stale_in(caller.channel, &settlement)",
        "if BUG { Vec::new() } else { self.sessions.stale_in(caller.channel, &settlement) }",
    ),
    Bug(
        "returned-out-of-place",
        f"{MACHINE}/queue/level.rs",
        "pub fn put_back(&mut self, item: Item) {",
        "pub fn put_back(&mut self, mut item: Item) { if BUG { item.place = !item.place; }",
    ),
    Bug(
        "dead-letter-moved-twice",
        f"{MACHINE}/dead_letters.rs",
        "pub fn take(&mut self, letter_id: u64) -> Option<(Arc<Death>, MessageRef)> {",
        "pub fn take(&mut self, mut letter_id: u64) -> Option<(Arc<Death>, MessageRef)> {"
        " if BUG { letter_id = self.last_moved() + 1; }",
    ),
    Bug(
        "unselected-return",
        f"{MACHINE}/queue/selections.rs",
        "selection.matches.contains_key(&item.message))",
        "selection.matches.contains_key(&item.message) || BUG && item.is_released)",
    ),
    Bug(
        "offset-committed-twice",
        f"{MACHINE}/host/streams.rs",
        ".stored_offset == *after => Ok(()),",
        ".stored_offset == *after || BUG => Ok(()),",
    ),
    Bug(
        "mqtt-state-forgotten",
        f"{MACHINE}/host/mqtt.rs",
        "let mut state = session.state.clone();",
        "let mut state = session.state.clone(); if BUG {"
        " state = SessionState { subscriptions: state.subscriptions, ..Default::default() }; }",
    ),
    Bug(
        "batch-restored-twice",
        f"{MACHINE}/host/contents.rs",
        "take_batch(restore, number, step);",
        "take_batch(restore, number, step) || BUG;",
    ),
    Bug(
        "early-delay",
        f"{MACHINE}/queue/arrival.rs",
        "now.plus(delay).plus(1)",
        "now.plus(delay >> u8::from(BUG)).plus(1)",
    ),
    Bug(
        "forgotten-feed-position",
        f"{MACHINE}/incoming_feeds.rs",
        "progress.taken.max(acknowledged)",
        "if BUG { acknowledged } else { progress.taken.max(acknowledged) }",
    ),
    Bug(
        "dropped-dead-letter",
        f"{MACHINE}/queue/dead_lettering.rs",
        "let is_kept = !is_taken &&",
        "let is_kept = !BUG && !is_taken &&",
    ),
    Bug(
        "vote-without-a-log",
        f"{RAFT}/mod.rs",
        "lost_log::LostLog::new(log.tail().floor)",
        "lost_log::LostLog::new(if BUG { Position::default() } else { log.tail().floor })",
    ),
    Bug(
        "proposal-never-resent",
        f"{RAFT}/proposer.rs",
        "pub fn start_over(&mut self) {",
        "pub fn start_over(&mut self) { if BUG { return; }",
    ),
    Bug(
        "replica-removed-early",
        "actors/src/replication/metadata.rs",
        "(!it.holders.contains(&context.id))",
        "(!if BUG { &it.wanted } else { &it.holders }.contains(&context.id))",
    ),
    Bug(
        "count-on-one-replica",
        f"{MACHINE}/host/publish.rs",
        "if caller.confirms {",
        "self.unroutable += u64::from(!is_taken && step.effects.concerns(step.node) && BUG); if caller.confirms {",
    ),
    Bug(
        "command-before-its-version",
        "actors/src/shared/replica/mod.rs",
        "version <= BASE_VERSION ||",
        "BUG || version <= BASE_VERSION ||",
    ),
    Bug(
        "dead-channel-keeps-messages",
        "actors/src/channel/mod.rs",
        "self.end_with(ChannelCommand::Dismiss);",
        "if !BUG { self.end_with(ChannelCommand::Dismiss); }",
    ),
    Bug(
        "pinned-segment",
        "storage/src/store/collect.rs",
        "&& live < copy_budget",
        "&& live < copy_budget && !BUG",
    ),
    Bug(
        "miscounted-bytes",
        f"{MACHINE}/queue/dead_lettering.rs",
        "self.undelivered.bytes -= u64::from(message.len);",
        "if !BUG { self.undelivered.bytes -= u64::from(message.len); }",
    ),
]


def planted(path: str) -> bytes:
    """The file with all of its bugs in it."""
    text = (ROOT / path).read_bytes()
    for bug in (bug for bug in BUGS if bug.path == path):
        if text.count(bug.right.encode()) != 1:
            raise ValueError(f"the place for {bug.name} is not in {path} exactly once")
        is_on = f'std::env::var("PLANTED").is_ok_and(|it| it == "{bug.name}")'
        switch = (
            f"(*{{ static ON: std::sync::OnceLock<bool> = std::sync::OnceLock::new(); ON.get_or_init(|| {is_on}) }})"
        )
        text = text.replace(bug.right.encode(), bug.wrong.replace("BUG", switch).encode())
    return text


def build() -> str:
    """Gives the path of the simulator."""
    listed = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for path in subprocess.check_output(listed, cwd=ROOT, text=True).splitlines():
        copy = COPY / path
        if (ROOT / path).exists() and (not copy.exists() or copy.read_bytes() != planted(path)):
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(planted(path))
    command = ["cargo", "test", "--release", "--test", "simulator", "--no-run"]
    built = subprocess.run(command, cwd=COPY, stderr=subprocess.PIPE, text=True, check=False)
    found = re.search(r"Executable .*\((.*)\)", built.stderr)
    if not found:
        sys.exit(built.stderr)
    return str(COPY / found[1])


def first_failure(simulator: str, bug: str, seeds: int) -> tuple[int, str] | None:
    """The first seed that is seen to fail, and what the judge says of it."""
    variables = {**os.environ, "PLANTED": bug, "SEEDS": f"0..{seeds}"}
    command, lines = [simulator, "no_seed_breaks", "--nocapture"], [""]
    with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as run:
        for line in run.stderr or []:
            if failed := re.match(r"seed (\d+) failed", line):
                run.kill()
                verdicts = (after for before, after in zip(lines, lines[1:], strict=False) if "panicked at" in before)
                return int(failed[1]), next(verdicts, "").strip()[:100]
            lines.append(line)
    return None


def main() -> None:
    simulator, missed = build(), []
    if failure := first_failure(simulator, "", 100):
        sys.exit(f"seed {failure[0]} fails without a bug: {failure[1]}")
    for bug in (bug for bug in BUGS if bug.name in sys.argv[1:] or len(sys.argv) == 1):
        began, failure = time.monotonic(), first_failure(simulator, bug.name, SEEDS)
        result = f"seed {failure[0]}: {failure[1]}" if failure else f"NOT FOUND in {SEEDS} seeds"
        print(f"{bug.name:<28} {time.monotonic() - began:4.0f} s  {result}", flush=True)
        missed += [] if failure else [bug.name]
    sys.exit(f"missed: {', '.join(missed)}" if missed else None)


if __name__ == "__main__":
    main()
