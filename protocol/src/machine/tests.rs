//! What a checkpoint's bytes depend on, and what the machine does with what it cannot read.

use super::{Effects, Machine};
use crate::archive::{Cursor, put_long};
use crate::checkpoint::{DeduplicationRecord, HostRecord, QueueRecord, chunks, read_record};
use crate::kinds::put_field;
use crate::log::*;
use crate::message::{Message, Past, Properties, Property, Table};
use crate::{ChannelId, ConnectionId, Epoch, GroupId, Incarnation, LogTime, NodeId, Unreadable, Version, checkpoint};
use std::collections::BTreeMap;
use xxhash_rust::xxh3::xxh3_128;

pub(super) const NODE: NodeId = NodeId(1);

pub(super) fn try_apply(
    machine: &mut Machine,
    number: u64,
    write: impl FnOnce(&mut Vec<u8>),
) -> Result<Effects, Unreadable> {
    let (mut data, index) = (Vec::new(), machine.position().index + 1);
    Origin { node: NODE, incarnation: Incarnation(1), number }.write(&mut data);
    write(&mut data);
    let entry = Entry { index, term: 1, time: LogTime(index), data: data.into() };
    let mut effects = Effects::new(NODE, Incarnation(1));
    machine.apply(&entry, &mut effects).map(|()| effects)
}

fn try_as_client(machine: &mut Machine, write: impl FnOnce(&mut Vec<u8>)) -> Result<(), Unreadable> {
    let sender = Sender { channel: ChannelId(1), connection: ConnectionId(1), confirms: false, outlives_errors: true };
    let propose = |out: &mut Vec<u8>| {
        put_sender(out, sender);
        write(out);
    };
    try_apply(machine, machine.applied_number(NODE) + 1, propose).map(drop)
}

pub(super) fn host_with_allowance(allowance: u32) -> Machine {
    let mut machine = Machine::new(GroupId(1));
    for command in [
        GroupCommand::Reconfigure(Configuration::of([NODE]).into()),
        GroupCommand::Register { replaces: None, alone: true, allowance },
    ] {
        try_apply(&mut machine, Origin::UNNUMBERED, |out| put_command(out, command)).unwrap();
    }
    machine
}

/// A virtual host with the queue `q`, which has two messages of each of so many groups, each with an id.
fn host_with_groups(groups: usize) -> Machine {
    let mut machine = host_with_allowance(u32::MAX);
    let arguments = Table::default().with_integer("x-deduplication-window", 1_000_000);
    let definition = QueueDefinition { arguments, ..QueueDefinition::default() };
    let fill = |out: &mut Vec<u8>| {
        let declare = ChannelCommand::DeclareQueue { name: "q".into(), definition, generated: false, queues_max: None };
        put_command(out, declare);
        for number in 0..2 * groups {
            let (headers, id) =
                (Table::default().with_integer("x-group-id", (number % groups) as i64), number.to_string());
            let properties = Properties::default()
                .with(Property::Headers, Some(headers.view().as_bytes()))
                .with(Property::MessageId, Some(id.as_bytes()));
            let (properties, past) = (&properties.to_bytes(), Past::None);
            let message = Message { past, exchange: b"", routing_key: b"q", properties, body: b"x", original: None };
            put_publish(out, false, &message);
        }
    };
    try_as_client(&mut machine, fill).unwrap();
    machine
}

#[test]
fn neither_the_records_nor_a_withdrawal_depend_on_where_the_chunks_in_memory_begin() {
    let mut worn = host_with_groups(3000);
    let get = ChannelCommand::Get { queue: "q".into(), epoch: Epoch::default(), no_ack: false };
    try_as_client(&mut worn, |out| (0..100).for_each(|_| put_command(out, get.clone()))).unwrap();
    let mut restored = Machine::read(&worn.to_bytes()[..]).unwrap();
    assert!(restored.to_bytes() == worn.to_bytes());

    let ready = worn.host().unwrap().browse(b"q", super::MessageState::Ready).unwrap();
    let messages = Vec::from_iter(ready.skip(900).take(200).map(|it| Serial::from(it.message)));
    let mut records = Vec::new();
    let withdrawal = Withdrawal { queue: "q".into(), messages, destinations: vec![] };
    put_command(&mut records, ChannelCommand::Withdraw(withdrawal.into()));
    for machine in [&mut worn, &mut restored] {
        try_as_client(machine, |out| put_transaction(out, &records)).unwrap();
        assert_eq!(machine.host().unwrap().queue_info(b"q").unwrap().ready, 6000 - 100 - 200);
    }
    assert!(restored.to_bytes() == worn.to_bytes());
}

#[test]
fn no_id_is_forgotten_within_its_window_unless_a_limit_is_set() {
    let mut machine = host_with_groups(1);
    let ids = Vec::from_iter((0..1_000_000).map(|number| (0, [0, number])));
    try_apply(&mut machine, 2, |out| put_command(out, HostCommand::Remember { queue: "q".into(), ids })).unwrap();
    let counts = machine.host().unwrap().queue_info(b"q").unwrap().ids;
    assert_eq!((counts.remembered, counts.evicted), (1_000_002, 0));
}

/// A queue's remembered ids as a later release might keep them: in another shape, and with one more field.
#[derive(Default)]
struct TwinOfSeenIds {
    lookups: u64,
    seen: BTreeMap<[u64; 2], i64>,
}

impl TwinOfSeenIds {
    fn save(&self, queue: crate::QueueId, out: &mut Vec<u8>) {
        let mut ids = Vec::from_iter(self.seen.iter().map(|(hash, seen)| (*seen, *hash)));
        ids.sort();
        for record in chunks(ids).map(DeduplicationRecord::Ids).map(QueueRecord::Deduplication) {
            put_field(out, &checkpoint::Record::Host(HostRecord::OfQueue { id: queue, record }));
        }
        if self.lookups > 0 {
            put_long(out, &[&[4, 99][..], &self.lookups.to_le_bytes()].concat());
        }
    }
}

#[test]
fn a_twin_with_one_more_field_has_the_same_digest_until_that_field_is_used() {
    let original = host_with_groups(1500).to_bytes();
    let saved_by_twin = |lookups| {
        let (mut input, mut twin) = (Cursor(&original), TwinOfSeenIds { lookups, ..TwinOfSeenIds::default() });
        let (mut out, mut owner) = (Vec::new(), None);
        Version::take_header(&mut input).unwrap().put_header(&mut out);
        while let Some(record) = read_record(&mut input.0, &mut Vec::new()).unwrap() {
            if let checkpoint::Record::Host(HostRecord::OfQueue { id, record }) = &record
                && let QueueRecord::Deduplication(DeduplicationRecord::Ids(ids)) = record
            {
                twin.seen.extend(ids.iter().map(|(seen, hash)| (*hash, *seen)));
                owner = Some(*id);
                continue;
            }
            if let Some(queue) = owner.take() {
                twin.save(queue, &mut out);
            }
            put_field(&mut out, &record);
        }
        assert_eq!(twin.seen.len(), 3000);
        out
    };
    assert_eq!(xxh3_128(&saved_by_twin(0)), xxh3_128(&original));
    let unknown = Unreadable::UnknownKind { of: "HostRecord", kind: 99 };
    assert_eq!(Machine::read(&saved_by_twin(1)[..]).err(), Some(unknown));
}

#[test]
fn what_a_later_release_wrote_is_refused_with_that_releases_name() {
    let later = Version { number: 9, release: "1.4.0".into() };
    let mut checkpoint = Vec::new();
    later.put_header(&mut checkpoint);
    let upgrade = |out: &mut Vec<u8>| put_command(out, GroupCommand::Upgrade(later));
    for error in [Machine::read(&checkpoint[..]).err(), try_apply(&mut host_with_groups(1), 0, upgrade).err()] {
        assert_eq!(error.unwrap().to_string(), "it has format version 9, which needs Lockstep 1.4.0 or later");
    }
}

#[test]
fn no_record_that_cannot_be_read_is_passed_over() {
    let unknown = |of, kind| Err(Unreadable::UnknownKind { of, kind });
    let cases: [(&[u8], _); 3] = [
        (&[77, 0, 0, 0, 0], unknown("log record", 77)),
        (&[9, 0, 0, 0, 1, 77], unknown("Command", 77)),
        (&[9, 0, 0, 0, 2, 4, 77], unknown("ChannelCommand", 77)),
    ];
    for (record, expected) in cases {
        let host = || host_with_groups(1);
        assert_eq!(try_as_client(&mut host(), |out| out.extend(record)), expected);
        assert_eq!(try_as_client(&mut host(), |out| put_transaction(out, record)), expected);
        assert_eq!(try_apply(&mut host(), Origin::UNNUMBERED, |out| out.extend(record)).map(drop), expected);
        let mut metadata = Machine { state: Machine::new(GroupId::METADATA).state, ..host() };
        assert_eq!(try_as_client(&mut metadata, |out| out.extend(record)), expected);
    }
    let cut_short = try_as_client(&mut host_with_groups(1), |out| out.extend([2, 0, 0, 0, 9]));
    assert!(matches!(cut_short, Err(Unreadable::Malformed(_))));
    let of_later_layout = try_as_client(&mut host_with_groups(1), |out| out[0] = 7);
    assert_eq!(of_later_layout, Err(Unreadable::TooNew(Version::of(7))));
}
