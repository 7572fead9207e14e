//! The machine, and what it reads from a disk or a peer.

use super::script::Script;
use crate::GroupId;

use crate::log::{Entry, EventReader, Origin};
use crate::machine::{Machine, MessageState, Subject};

/// Well-formed commands in any order. A twin that is often restored from a checkpoint has to do just the same.
pub fn machine(bytes: &[u8]) {
    let (mut script, group) = script_of(bytes);
    let mut twin = Machine::new(group);
    for (entry, effects) in script.by_ref() {
        if entry.index % 4 == 0 {
            // Reading works the sums out afresh, so it would hide a miscount.
            if let Some(host) = twin.host() {
                assert_eq!(host.audit(), Ok(()));
            }
            twin = Machine::read(&twin.to_bytes()[..]).expect("a checkpoint opens");
        }
        let repeated = Script::apply(&mut twin, &entry).expect("it is well formed");
        assert_eq!((effects.channels, effects.notices), (repeated.channels, repeated.notices));
    }
    assert!(script.machine.to_bytes() == twin.to_bytes(), "the twin's state differs");
    let summary = Machine::read(&twin.topology_summary(&Subject::Everything)[..]).expect("a summary opens");
    assert_eq!(shown(&summary), shown(&script.machine));
    let streams = twin.host().into_iter().flat_map(|host| host.streams());
    let chunks = Vec::from_iter(streams.flat_map(|view| view.stream.chunks_from(0)));
    for chunk in &chunks {
        let mut items = chunk.items(script.bytes_at(chunk.records)).peekable();
        assert_eq!(items.peek().map(|item| item.offset), Some(chunk.first));
        let (end, messages) = items.fold((0, 0), |(_, count), item| (item.end(), count + item.content.count()));
        assert_eq!((end, messages), (chunk.end, chunk.messages));
    }
    let is_message = |live: &_| chunks.iter().all(|chunk| chunk.records != *live);
    twin.live_messages().filter(is_message).for_each(|message| _ = script.stored(message));
    check_counts(&twin);
}

/// A proposal of any bytes, or a real one with some bytes changed, for a machine that has some state.
pub fn entries(bytes: &[u8]) {
    let (story, damage) = bytes.split_at(bytes.len() * 3 / 4);
    let (mut script, group) = script_of(story);
    script.by_ref().for_each(drop);
    let Some((last, earlier)) = script.log.split_last() else { return };
    let mut machine = Machine::new(group);
    earlier.iter().for_each(|entry| drop(Script::apply(&mut machine, entry)));
    for data in [[&last.data[..Origin::ENCODED_LEN], damage].concat(), patched(last.data.to_vec(), damage)] {
        let mut machine = machine.clone();
        if Script::apply(&mut machine, &Entry { data: data.into(), ..*last }).is_ok() {
            check_counts(&machine);
        }
    }
    let mut events = EventReader::default();
    events.feed(bytes.into());
    while let Ok(Some(_)) = events.take() {}
}

/// A checkpoint of any bytes, or a real one with some bytes changed. Its digest would have refused either.
pub fn checkpoints(bytes: &[u8]) {
    let (story, damage) = bytes.split_at(bytes.len() * 3 / 4);
    let mut script = script_of(story).0;
    script.by_ref().for_each(drop);
    for state in [bytes.into(), patched(script.machine.to_bytes(), damage)] {
        if let Ok(machine) = Machine::read(&state[..]) {
            Machine::read(&machine.to_bytes()[..]).expect("what opens can be saved again");
        }
    }
}

fn script_of(bytes: &[u8]) -> (Script<'_>, GroupId) {
    let group = if bytes.first().is_some_and(|first| first % 8 == 7) { GroupId::METADATA } else { GroupId(1) };
    (Script::new(group, bytes.get(1..).unwrap_or_default()), group)
}

fn patched(mut bytes: Vec<u8>, damage: &[u8]) -> Vec<u8> {
    let Some((count, patches)) = damage.split_first() else { return bytes };
    for [high, low, byte] in patches.as_chunks().0.iter().take(usize::from(count % 8)) {
        let place = usize::from(u16::from_be_bytes([*high, *low])) % bytes.len();
        bytes[place] = *byte;
    }
    bytes
}

/// What a node that has only a topology summary shows of a virtual host.
fn shown(machine: &Machine) -> Option<impl PartialEq + std::fmt::Debug + use<>> {
    let host = machine.host()?;
    let queues = Vec::from_iter(host.queue_names().map(|name| (host.queue_info(name), host.is_starved(name))));
    let bindings = Vec::from_iter(host.topology().exchanges().flat_map(|(name, _)| host.bindings_from(name)));
    Some((queues, bindings, host.summary(false).messages, host.summary(false).counters, host.copies().count()))
}

fn check_counts(machine: &Machine) {
    let Some(host) = machine.host() else { return };
    assert_eq!(host.audit(), Ok(()));
    for name in host.queue_names() {
        let info = host.queue_info(name).expect("it is listed");
        let count = |state| host.browse(name, state).expect("it is listed").count() as u64;
        assert_eq!([info.delayed, info.unacked], [MessageState::Delayed, MessageState::Unacked].map(count), "{name}");
        assert!(count(MessageState::Ready) <= info.messages(), "{name}");
    }
    host.contents(machine.time()).for_each(drop);
}
