//! Salvaging a lone node's damaged directory, or a lost cluster's last one, into a new one. The old one is only read.

mod carve;
pub(crate) mod group_files;
mod recovery;
mod set_aside;

pub use set_aside::set_aside;

use crate::bodies::sorted;
use crate::data_dir::{IDENTITY, UNFINISHED, group_of, group_path, lock};
use crate::error::At;
use crate::{DataDir, Disk, Error, Identity, Result, SEGMENT_BYTES_DEFAULT, Snapshot, Store, small_file};
use group_files::{GroupFiles, unless_damaged};
use lockstep_protocol::log::{Configuration, Members, Profile};
use lockstep_protocol::machine::{Effects, Machine};
use lockstep_protocol::message::MessageRef;
use lockstep_protocol::{GroupId, Incarnation, Name, NodeId};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;

const PART_BYTES: usize = 16 << 20;

pub enum RepairMode {
    /// A lone node's directory, with the name to use if its identity is lost.
    Lone(String),
    /// A member's directory, after its cluster has lost its majority for good. The id is for its new cluster of one.
    Survivor(uuid::Uuid),
}

/// The outcome of salvaging one Raft group.
pub struct Salvaged {
    pub group: GroupId,
    /// The directory had no replica of the group, so it begins empty.
    pub was_elsewhere: bool,
    pub state: Machine,
    /// The entries whose effects are not known.
    pub lost_entries: Vec<RangeInclusive<u64>>,
    /// The files that say how far the log reached are gone, so any amount may be missing from its end.
    pub is_end_unknown: bool,
    /// Entries after the first lost one were found, and their settlements were not applied.
    pub has_skipped_acks: bool,
    /// By queue, the messages that were waiting and whose bodies are gone.
    pub lost_messages: BTreeMap<Name, u64>,
}

/// Salvages `from` into a new directory, and returns the copy's identity and the outcome for each Raft group.
pub fn repair(disk: Arc<dyn Disk>, from: &Path, into: &Path, mode: RepairMode) -> Result<(Identity, Vec<Salvaged>)> {
    let names = disk.list(from).at(from)?;
    let refuse = |cause| Error::NotRepairable { path: from.into(), cause };
    let mut groups: BTreeSet<_> = names.iter().filter_map(|name| group_of(name)).collect();
    if groups.is_empty() && !names.iter().any(|name| name == IDENTITY) {
        return Err(refuse("it is not a data directory; check --data-dir"));
    }
    let _lock = lock(&*disk, from)?;
    let mut old = match (unless_damaged(small_file::read::<Identity>(&*disk, &from.join(IDENTITY)))?, &mode) {
        (Some(identity), _) => identity,
        (None, RepairMode::Lone(node)) => Identity { node: node.clone(), id: NodeId(1), ..Identity::default() },
        (None, RepairMode::Survivor(_)) => return Err(refuse("its identity file is damaged; choose another survivor")),
    };

    groups.append(&mut old.groups);
    groups.insert(GroupId::METADATA);
    let replay = |group| {
        let mut files = GroupFiles::survey(&*disk, &group_path(from, group))?;
        Ok((replay(group, &mut files, &old)?, files))
    };
    let mut replayed = groups.iter().copied().map(replay).collect::<Result<Vec<_>>>()?;
    let is_member =
        old.members.all.len() > 1 || replayed.iter().any(|(it, _)| it.state.configuration().all().count() > 1);
    let metadata = replayed.iter_mut().find_map(|(group, _)| group.state.metadata_mut()).expect("it is among them");
    groups.iter().for_each(|group| metadata.adopt(*group));
    match mode {
        RepairMode::Lone(_) if is_member => {
            return Err(refuse("it is a cluster member's; start it as before, and its peers repair it"));
        }
        RepairMode::Lone(_) => {}
        RepairMode::Survivor(_) if metadata.cluster.is_none() => {
            return Err(refuse("it has yet to catch up with its cluster; choose another survivor"));
        }
        RepairMode::Survivor(cluster) => metadata.cluster = Some(cluster),
    }
    let profile = Profile { name: old.node.clone(), ..Profile::default() };
    let mut members = Members::founders([(old.id, profile)]);
    members.machine_version = old.members.machine_version;
    if metadata.cluster.is_some() {
        metadata.start_over_with(members.clone());
    }
    let (node, founders) = (old.node.clone(), vec![old.node.clone()]);
    let (id, directory, cluster) = (old.id, old.directory, metadata.cluster);
    let identity = Identity { node, id, directory, cluster, founders, members, ..Identity::default() };
    for group in Vec::from_iter(metadata.groups().filter(|group| !groups.contains(group))) {
        let (salvaged, files) = replay(group)?;
        replayed.push((Salvaged { was_elsewhere: true, is_end_unknown: false, ..salvaged }, files));
    }
    replayed.iter_mut().for_each(|(salvaged, _)| salvaged.state.give_to(id));
    if into.starts_with(from) {
        return Err(refuse("the copy cannot go inside it; choose another --into"));
    }
    match disk.list(into).unwrap_or_default() {
        names if names.iter().any(|name| name == UNFINISHED) => return Err(Error::Unfinished(into.into())),
        names if !names.is_empty() => {
            return Err(refuse("the directory for the copy is not empty; choose another --into"));
        }
        _ => {}
    }

    // Without the marker, a copy that ran out of room would start as a healthy broker with no messages.
    let marker = into.join(UNFINISHED);
    disk.create_directory(into).and_then(|()| disk.create(&marker)).and_then(|_| disk.sync_directory(into)).at(into)?;
    let copy = DataDir::open_unchecked(disk.clone(), into, identity.clone(), SEGMENT_BYTES_DEFAULT)?;
    copy.update_identity(|saved| saved.members = identity.members.clone())?;
    for (salvaged, files) in &mut replayed {
        let group = salvaged.group;
        save(salvaged, files, |founders, snapshot| Ok(copy.open_group(group, founders, snapshot)?.0))?;
    }
    copy.close();
    disk.remove(&marker).and_then(|()| disk.sync_directory(into)).at(into)?;
    Ok((identity, replayed.into_iter().map(|(salvaged, _)| salvaged).collect()))
}

/// Opens a store, with its founders if it is new, or with a snapshot to install.
trait Open: Fn(Option<Configuration>, Option<Snapshot>) -> Result<Arc<Store>> {}

impl<F: Fn(Option<Configuration>, Option<Snapshot>) -> Result<Arc<Store>>> Open for F {}

fn replay(group: GroupId, files: &mut GroupFiles, identity: &Identity) -> Result<Salvaged> {
    let mut state = files.checkpoint.take().unwrap_or_else(|| Machine::new(group));
    let (mut lost_entries, mut has_skipped_acks) = (Vec::new(), false);
    let (mut next, mut effects) = (state.position().index + 1, Effects::new(NodeId(0), Incarnation(0)));
    let start = next;
    for index in files.indexes().into_iter().filter(|index| *index >= start) {
        let Some(entry) = files.whole(index)? else {
            // Only a lost checkpoint knew which queues these were in.
            if let Some(bodies) = files.bodies(index)?
                && let Some(messages) = bodies.thinned()
            {
                for (offset, message) in messages.iter() {
                    state.adopt_orphan(MessageRef { index, offset: *offset, len: message.len() as u32 }, message);
                }
            }
            continue;
        };
        // Without a manifest, only its term shows that an entry is of a suffix that was replaced.
        if entry.term < state.position().term {
            continue;
        } else if index > next {
            lost_entries.push(next..=index - 1);
            state.release_all();
            state.raise_version(identity.members.machine_version);
            has_skipped_acks = true;
        }
        if identity.set_aside.contains(&(group, index)) {
            state.pass_over(&entry);
        } else {
            let applied = if has_skipped_acks { state.salvage(&entry) } else { state.apply(&entry, &mut effects) };
            applied.map_err(|cause| Error::UnreadableEntry { group, index, cause })?;
        }
        effects.notices.clear();
        next = index + 1;
    }
    if next <= files.last_index {
        lost_entries.push(next..=files.last_index);
    }
    state.release_all();
    state.skip_to(files.last_index);
    let (was_elsewhere, is_end_unknown, lost_messages) = (false, files.is_end_unknown, BTreeMap::new());
    Ok(Salvaged { group, was_elsewhere, state, lost_entries, is_end_unknown, has_skipped_acks, lost_messages })
}

/// Writes the salvaged state and its messages into the copy, as a snapshot.
fn save(salvaged: &mut Salvaged, files: &mut GroupFiles, open: impl Open) -> Result<()> {
    let live = sorted(salvaged.state.live_messages());
    let store = open(Some(salvaged.state.configuration().clone()), None)?;
    let (mut parts, mut lost) = (Vec::new(), BTreeSet::new());
    let (mut messages, mut bytes) = (Vec::new(), 0);
    for neighbours in live.chunk_by(|left, right| left.index == right.index) {
        let bodies = files.bodies(neighbours[0].index)?;
        for reference in neighbours {
            match bodies.as_ref().and_then(|bodies| bodies.get(*reference)) {
                Some(message) => messages.push((*reference, bytes::Bytes::copy_from_slice(&message))),
                None => drop(lost.insert(*reference)),
            }
            bytes += reference.cost() as usize;
        }
        if bytes >= PART_BYTES && !messages.is_empty() {
            parts.push(store.write_thin(&std::mem::take(&mut messages), store.pace())?);
            bytes = 0;
        }
    }
    if !messages.is_empty() {
        parts.push(store.write_thin(&messages, store.pace())?);
    }
    if let Some(host) = salvaged.state.host_mut() {
        salvaged.lost_messages = host.drop_lost(|message| lost.contains(&message));
    }
    let snapshot = Snapshot::of(store.write_checkpoint(&salvaged.state)?, parts);
    store.close();
    open(None, Some(snapshot)).map(|store| drop(store.close()))
}
