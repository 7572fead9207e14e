//! Logs, checkpoints and frames as each version wrote them, in `protocol/recorded/`. None may ever give another result.
//!
//! A version that has no recording yet makes its own, and fails once so that the new files are noticed.

mod effects;
mod patterns;
mod record;
mod seeds;

use crate::archive::{Cursor, Decode, Encode};
use crate::fuzzing::Script;
use crate::log::{Entry, Members, Profile};
use crate::machine::Machine;
use crate::peer::{Frame, Head, Hello, Purpose, RaftKind, RaftMessage};
use crate::{GroupId, Incarnation, LogTime, NodeId, Position, VERSION, Version};
use std::path::{Path, PathBuf};

/// Between them, these seeds give every kind of record and notice that `seeds.rs` has found.
const SEEDS: [u64; 13] = [472, 624, 628, 646, 660, 672, 677, 710, 718, 740, 759, 790, 798];

fn directory() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("recorded")
}

fn recording(name: &str, make: impl FnOnce() -> Vec<u8>) -> Vec<u8> {
    std::fs::read(directory().join(name)).unwrap_or_else(|_| {
        std::fs::write(directory().join(name), make()).unwrap();
        panic!("{name} was missing, and has been recorded; commit it")
    })
}

/// Replays each log from its start, and from each of its checkpoints, as replicas that were stopped there would.
fn replay(recording: &[u8], version: u32) {
    let (mut input, mut replicas) = (Cursor(recording), Vec::new());
    let hash = if version == 1 { effects::hash } else { effects::hash_with_notices };
    while !input.0.is_empty() {
        let [group, index, time, expected] = [(); 4].map(|()| input.u64().unwrap());
        let entry = Entry { index, term: 1, time: LogTime(time), data: input.long().unwrap().to_vec().into() };
        let place = format!("in version {version}, {} bytes before the end; see docs/formats.md", input.0.len());
        if index == 1 {
            replicas = vec![Machine::new(GroupId(group))];
        }
        for machine in &mut replicas {
            let effects = Script::apply(machine, &entry).unwrap();
            assert!(hash(&effects) == expected, "other effects {place}: {effects:?}");
        }
        let checkpoint = input.long().unwrap();
        if !checkpoint.is_empty() {
            let restored = Machine::read(checkpoint).unwrap();
            let records = restored.to_bytes();
            assert!(version == 1 || records == checkpoint, "a checkpoint is written differently {place}");
            assert!(replicas.iter().all(|machine| machine.to_bytes() == records), "another state {place}");
            replicas.push(restored);
        }
    }
}

#[test]
fn every_recorded_log_gives_the_effects_and_the_states_that_it_gave_from_each_of_its_checkpoints() {
    recording(&format!("version-{VERSION}.logs"), || record::logs(&SEEDS));
    for version in 1..=VERSION {
        replay(&std::fs::read(directory().join(format!("version-{version}.logs"))).unwrap(), version);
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
    let frame = Frame { head: Head::Raft { group: GroupId(13), message }, blobs: vec!["entry".into()] };
    let id = Some(uuid::Uuid::from_u128(14));
    let profile = Profile { name: "n".into(), address: "localhost:25672".into(), directory: id, machine_version: 15 };
    let hello = Hello {
        purpose: Purpose::ForwardedRequest,
        from: NodeId(16),
        to: Some(NodeId(17)),
        members: Members::founders([(NodeId(18), profile.clone())]),
        version: Version::of(2),
        cluster: id,
        your_directory: None,
        your_generation: 19,
        refusal: Some("no".into()),
        profile,
    };
    let mut wire = Vec::new();
    frame.write_prefix(&mut wire);
    wire.extend([&frame.blobs[0][..], &hello.encode()].concat());

    let recorded = recording(&format!("version-{VERSION}.frames"), || wire.clone());
    assert!(wire == recorded, "the peer protocol has changed; see docs/formats.md");
    let mut input = Cursor(&recorded);
    assert_eq!(Frame::parse(&input.long().unwrap().to_vec().into()), Ok(frame));
    assert_eq!(Hello::decode(input.0), Ok(hello));
}
