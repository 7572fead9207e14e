//! Logs and frames as each version wrote them, in `protocol/recorded/`. None may ever give another result.
//!
//! A version that has no recording yet makes its own, and fails once so that the new files are noticed.

use crate::archive::{Cursor, Decode, Encode, put_long};
use crate::fuzzing::Script;
use crate::log::{ENTRY_VERSION, Entry, Members, Profile};
use crate::machine::{Effects, MACHINE_VERSION, Machine};
use crate::peer::{Frame, Head, Hello, Purpose, RaftKind, RaftMessage, Versions};
use crate::{GroupId, Incarnation, LogTime, NodeId, Position};
use std::path::{Path, PathBuf};
use xxhash_rust::xxh3::xxh3_64_with_seed;

fn directory() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("recorded")
}

fn recording(name: &str, make: impl FnOnce() -> Vec<u8>) -> Vec<u8> {
    std::fs::read(directory().join(name)).unwrap_or_else(|_| {
        std::fs::write(directory().join(name), make()).unwrap();
        panic!("{name} was missing, and has been recorded; commit it")
    })
}

/// It covers the state's encoding too, since that is what replicas compare.
fn result(machine: &Machine, effects: &Effects) -> u64 {
    xxh3_64_with_seed(&machine.encode(), effects.channels.values().flatten().count() as u64)
}

/// Each entry is its group, index, time, result and data. One with the index 1 begins another log.
fn record_logs() -> Vec<u8> {
    let (mut out, mut random) = (Vec::new(), fastrand::Rng::with_seed(1));
    for group in [0, 1].into_iter().flat_map(|group| vec![group; 2 + 10 * group as usize]) {
        let bytes = Vec::from_iter((0..3500).map(|_| random.u8(..)));
        let mut script = Script::new(GroupId(group), &bytes);
        while let Some((entry, effects)) = script.next() {
            let head = [group, entry.index, entry.time.0, result(&script.machine, &effects)];
            out.extend(head.into_iter().flat_map(u64::to_be_bytes));
            put_long(&mut out, &entry.data);
        }
    }
    out
}

#[test]
fn every_recorded_log_gives_the_results_that_it_gave() {
    recording(&format!("entries-{ENTRY_VERSION}-machine-{MACHINE_VERSION}.logs"), record_logs);
    let paths = std::fs::read_dir(directory()).unwrap().map(|entry| entry.unwrap().path());
    for path in paths.filter(|path| path.extension().is_some_and(|it| it == "logs")) {
        let bytes = std::fs::read(&path).unwrap();
        let (mut input, mut machine) = (Cursor(&bytes), None);
        while !input.0.is_empty() {
            let [group, index, time, expected] = [(); 4].map(|()| input.u64().unwrap());
            let entry = Entry { index, term: 1, time: LogTime(time), data: input.long().unwrap().to_vec().into() };
            machine.take_if(|_| index == 1);
            let machine = machine.get_or_insert_with(|| Machine::new(GroupId(group)));
            let effects = Script::apply(machine, &entry);
            assert!(
                result(machine, &effects) == expected,
                "{path:?} now gives another result at {entry:?}; see docs/formats.md"
            );
        }
    }
}

#[test]
fn a_frame_and_a_hello_are_written_as_they_were() {
    let message = RaftMessage {
        kind: RaftKind::Append,
        incarnation: Incarnation(1),
        term: 2,
        log: Position { term: 3, index: 4 },
        commit: Position { term: 5, index: 6 },
        rejected: Some(7),
        transfer: false,
        entries: vec![(8, LogTime(9))],
        now: LogTime(10),
        needed_after: 11,
        is_whole: true,
        would_lead: false,
        voters: vec![NodeId(12)],
    };
    let frame = Frame { head: Head::Raft(GroupId(13), message), blobs: vec!["entry".into()] };
    let id = Some(uuid::Uuid::from_u128(14));
    let profile = Profile { name: "n".into(), address: "localhost:25672".into(), directory: id, machine_version: 15 };
    let hello = Hello {
        purpose: Purpose::Visit,
        from: NodeId(16),
        to: Some(NodeId(17)),
        members: Members::founders([(NodeId(18), profile.clone())]),
        cluster: id,
        your_directory: None,
        refusal: Some("no".into()),
        profile,
    };
    let mut wire = Vec::new();
    frame.write_prefix(&mut wire);
    wire.extend([&frame.blobs[0][..], &hello.encode()].concat());

    let recorded = recording(&format!("peer-{}.frames", Versions::OWN.latest), || wire.clone());
    assert!(wire == recorded, "the peer protocol has changed; see docs/formats.md");
    let mut input = Cursor(&recorded);
    assert_eq!(Frame::parse(&input.long().unwrap().to_vec().into()), Ok(frame));
    assert_eq!(Hello::decode(input.0), Ok(hello));
}
