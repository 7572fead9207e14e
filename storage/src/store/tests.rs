use crate::repair::group_files::GroupFiles;
use crate::{Append, DataDir, Error, Identity, OsDisk, Recovered, Store};
use lockstep_protocol::log::*;
use lockstep_protocol::machine::{Effects, Machine};
use lockstep_protocol::message::{Message, MessageRef, Past};
use lockstep_protocol::{ChannelId, ConnectionId, GroupId, Incarnation, LogTime, NodeId, Position};
use std::path::{Path, PathBuf};
use std::sync::Arc;

const GROUP: GroupId = GroupId(1);
const SEGMENT_BYTES: u64 = 64 << 10;

fn open(path: &Path, peers: &[&str]) -> crate::Result<(Arc<Store>, Recovered)> {
    let profile = |name: &&str| Profile { name: name.to_string(), address: "somewhere".into(), ..Profile::default() };
    let members = Members::founders((1..).map(NodeId).zip(["n1"].iter().chain(peers).map(profile)));
    let founders = Configuration::of(members.all.keys().copied());
    let identity = Identity { node: "n1".into(), id: NodeId(1), members, ..Identity::default() };
    DataDir::open(Arc::new(OsDisk), path, identity, SEGMENT_BYTES)?.open_group(GROUP, Some(founders), None)
}

fn entry(index: u64, term: u64, len: usize) -> Entry {
    Entry { index, term, time: LogTime(index), data: (0..len).map(|byte| (byte as u64 + index) as u8).collect() }
}

fn append(store: &Store, entries: &[Entry]) {
    store.append(&Append { entries: entries.to_vec(), term: 9, vote: 2, ..Append::default() }).unwrap();
}

fn files(path: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(path.join("group-1")).unwrap().map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> = paths.filter(|path| path.extension().is_some_and(|found| found == extension)).collect();
    paths.sort();
    paths
}

fn damage(path: &Path, entry: &Entry) {
    let mut bytes = std::fs::read(path).unwrap();
    let found = bytes.windows(entry.data.len()).rposition(|window| window == entry.data).unwrap();
    bytes[found] ^= 1;
    std::fs::write(path, bytes).unwrap();
}

#[test]
fn entries_of_every_size_come_back_and_a_conflicting_suffix_is_replaced() {
    let directory = tempfile::tempdir().unwrap();
    let (store, _) = open(directory.path(), &[]).unwrap();
    let sizes = [0, 1, 4031, 4032, 4033, 8128, 1 << 20, 2_600_000, 5, 6];
    let mut entries: Vec<_> = sizes.iter().zip(1..).map(|(size, index)| entry(index, 1, *size)).collect();
    entries.chunks(3).for_each(|chunk| append(&store, chunk));
    entries.truncate(8);
    entries.push(entry(9, 2, 10));
    append(&store, &entries[8..]);
    drop(store);

    let (_, recovered) = open(directory.path(), &[]).unwrap();
    assert_eq!(recovered.uncommitted, entries);
    assert_eq!((recovered.tail.last(), recovered.tail.vote), (Position { term: 2, index: 9 }, 2));
}

#[test]
fn a_small_message_of_a_large_entry_is_read_without_the_rest_before_and_after_thinning() {
    let directory = tempfile::tempdir().unwrap();
    let (store, _) = open(directory.path(), &[]).unwrap();
    let large = entry(1, 1, 6 << 20);
    append(&store, std::slice::from_ref(&large));
    let places = [(100, 1 << 20), (2 << 20, 900_000), ((4 << 20) - 50, 100), (5 << 20, 10)];
    let messages = places.map(|(offset, len)| {
        (MessageRef { index: 1, offset, len }, large.data.slice(offset as usize..(offset + len) as usize))
    });
    let check = || {
        for (reference, message) in &messages {
            let bodies = store.bodies(reference.span()).unwrap().unwrap();
            assert!(bodies.get(*reference).unwrap() == message && bodies.weight() < (2 << 20) + 1000);
        }
    };
    check();
    let thin = store.write_thin(&messages, store.pace()).unwrap();
    store.edit(|manifest| manifest.parts = vec![thin]).unwrap();
    check();
}

#[test]
fn a_damaged_last_commit_stops_a_lone_node_and_gives_a_member_a_floor() {
    for (peers, (kind, len)) in
        [&[][..], &["n2", "n3"]].into_iter().flat_map(|it| [(it, ("journal", 3000)), (it, ("log", 4000))])
    {
        let directory = tempfile::tempdir().unwrap();
        let (store, _) = open(directory.path(), peers).unwrap();
        append(&store, &[entry(1, 1, 50)]);
        append(&store, &[entry(2, 1, len)]);
        drop(store);
        let segment = files(directory.path(), kind).remove(0);
        damage(&segment, &entry(2, 1, len));

        match open(directory.path(), peers) {
            Err(Error::Damaged { path, .. }) => assert!(peers.is_empty() && path == segment),
            Ok((_, Recovered { tail, .. })) => {
                assert!(!peers.is_empty());
                assert_eq!((tail.last_index, tail.floor), (1, Position { term: 1, index: 2 }));
            }
            Err(error) => panic!("{error}"),
        }
    }
}

#[test]
fn journaled_entries_are_read_before_and_after_any_restart() {
    let (directory, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let (mut log, mut term) = (Vec::<Entry>::new(), 1);
    for _ in 0..30 {
        let (store, recovered) = open(directory.path(), &[]).unwrap();
        assert_eq!(recovered.uncommitted, log);
        for _ in 0..random.usize(..10) {
            if random.u8(..8) == 0 {
                log.truncate(log.len().saturating_sub(2));
                term += 1;
            }
            log.push(entry(log.len() as u64 + 1, term, [10, 300, 3900, 9000][random.usize(..4)]));
            append(&store, &log[log.len() - 1..]);
            for entry in log.iter().rev().take(6) {
                assert_eq!(store.entries(entry.index..=u64::MAX, 1).unwrap(), std::slice::from_ref(entry));
            }
        }
    }
}

#[test]
fn damage_inside_the_journal_is_found_without_the_mark() {
    let directory = tempfile::tempdir().unwrap();
    let (store, _) = open(directory.path(), &[]).unwrap();
    (1..=4).for_each(|index| append(&store, &[entry(index, 1, 100)]));
    drop(store);
    let journal = files(directory.path(), "journal").remove(0);
    damage(&journal, &entry(3, 1, 100));
    std::fs::remove_file(directory.path().join("group-1/mark")).unwrap();
    assert!(matches!(open(directory.path(), &[]), Err(Error::Damaged { path, .. }) if path == journal));
}

#[test]
fn one_live_message_keeps_only_itself() {
    let directory = tempfile::tempdir().unwrap();
    let (store, _) = open(directory.path(), &[]).unwrap();
    let (mut machine, mut effects) = (Machine::new(GROUP), Effects::new(NodeId(1), Incarnation(0)));
    machine.give_to(NodeId(1));
    for number in 0..20 {
        let mut data = Vec::new();
        Origin { node: NodeId(1), incarnation: Incarnation(1), number }.write(&mut data);
        if number == 0 {
            put_command(&mut data, GroupCommand::Register { replaces: None, alone: true, allowance: u32::MAX });
        }
        put_sender(
            &mut data,
            Sender { channel: ChannelId(1), connection: ConnectionId(1), confirms: false, outlives_errors: false },
        );
        let definition = QueueDefinition::default();
        put_command(
            &mut data,
            ChannelCommand::DeclareQueue { name: "q".into(), definition, generated: false, queues_max: None },
        );
        let (routing_key, body) =
            if number == 3 { (&b"q"[..], &b"kept"[..]) } else { (&b"nowhere"[..], &[7; 30_000][..]) };
        put_publish(
            &mut data,
            false,
            &Message { past: Past::None, exchange: b"", routing_key, properties: b"\0\0", body, original: None },
        );
        let entry = Entry { index: number + 1, term: 1, time: LogTime(0), data: data.into() };
        machine.apply(&entry, &mut effects).unwrap();
        append(&store, &[entry]);
    }
    let checkpoint = store.write_checkpoint(&machine).unwrap();
    let first = store.collect(checkpoint, &machine, u64::MAX, &Default::default()).unwrap();
    let second = store.collect(checkpoint, &machine, u64::MAX, &first).unwrap();
    assert!(first.unfinished && !second.unfinished);
    drop(store);

    assert_eq!((files(directory.path(), "log").len(), files(directory.path(), "bodies").len()), (1, 1));
    let (store, recovered) = open(directory.path(), &[]).unwrap();
    let live: Vec<_> = recovered.machine.live_messages().collect();
    assert_eq!(Message::parse(&store.messages(&live).unwrap().unwrap()[0]).unwrap().body, b"kept");
}

#[test]
fn a_repair_takes_no_body_from_an_entry_that_was_replaced() {
    for has_manifest in [true, false] {
        let directory = tempfile::tempdir().unwrap();
        let ((store, _), group) = (open(directory.path(), &[]).unwrap(), directory.path().join("group-1"));
        append(&store, &[entry(1, 1, 5000), entry(2, 1, 5000)]);
        let right = Entry { data: vec![7; 5000].into(), ..entry(2, 2, 0) };
        append(&store, std::slice::from_ref(&right));
        let reference = MessageRef { index: 2, offset: 0, len: 5000 };
        let thin = store.write_thin(&[(reference, right.data.clone())], store.pace()).unwrap();
        store.edit(|manifest| manifest.parts[1] = thin).unwrap();
        if !has_manifest {
            let mut machine = Machine::new(GROUP);
            machine.skip_to(2);
            store.write_checkpoint(&machine).unwrap();
            std::fs::remove_file(group.join("manifest")).unwrap();
        }
        assert_eq!(files(directory.path(), "log").len(), 1);
        let bodies = GroupFiles::survey(&OsDisk, &group).unwrap().bodies(2).unwrap().unwrap();
        assert!(bodies.get(reference).unwrap() == right.data);
    }
}
