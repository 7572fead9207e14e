//! Single active consumers: which of the readers that share a name may read.
//!
//! A reader that has to give way is asked to step down first, so that it can store its offset before the next starts.

use super::Stream;
use crate::checkpoint::ReaderGroup;
use crate::limits::READER_GROUP_MEMBERS_MAX;
use crate::machine::{Effect, step::Step};
use crate::{Cause, ChannelKey, ConsumerId, Fault, Name};

type Member = (ChannelKey, ConsumerId);

impl Stream {
    pub(in crate::machine) fn grouped_readers(&self) -> impl Iterator<Item = Member> {
        self.groups.values().flat_map(|group| group.members.iter().copied())
    }

    /// Adds a member. It learns whether it is active from [`Self::choose_active`].
    pub(in crate::machine) fn join(
        &mut self,
        name: &Name,
        member: Member,
        partition: Option<u64>,
    ) -> Result<(), Fault> {
        let group =
            self.groups.get_or_insert_with(name.clone(), || ReaderGroup { partition, ..ReaderGroup::default() });
        let refuse =
            |cause: String| Err(Cause::PreconditionFailed.because(format!("the readers named '{name}' {cause}")));
        if group.partition != partition {
            return refuse("differ in their super stream".into());
        } else if group.members.len() >= READER_GROUP_MEMBERS_MAX {
            return refuse(format!("have reached the limit of {READER_GROUP_MEMBERS_MAX}"));
        }
        group.members.push(member);
        Ok(())
    }

    pub(in crate::machine) fn leave(&mut self, name: &Name, member: Member, step: &mut Step) {
        let Some(group) = self.groups.get_mut(name) else { return };
        step.cost += group.members.len() as u64 / 16;
        group.members.retain(|other| *other != member);
        if group.active == Some(member) {
            (group.active, group.is_stepping_down) = (None, false);
        }
        match group.members.is_empty() {
            true => _ = self.groups.remove(name),
            false => self.choose_active(name, step),
        }
    }

    pub(in crate::machine) fn step_down(&mut self, name: &Name, member: Member, step: &mut Step) {
        if let Some(group) = self.groups.get_mut(name).filter(|it| it.is_stepping_down && it.active == Some(member)) {
            (group.active, group.is_stepping_down) = (None, false);
            self.choose_active(name, step);
        }
    }

    pub(in crate::machine) fn choose_active(&mut self, name: &Name, step: &mut Step) {
        let Some(group) = self.groups.get_mut(name) else { return };
        let place = group.partition.unwrap_or(0).checked_rem(group.members.len() as u64);
        let Some(&wanted) = place.and_then(|place| group.members.get(place as usize)) else { return };
        let ((channel, consumer), is_active) = match group.active {
            None => (*group.active.insert(wanted), true),
            Some(active) if active != wanted && !std::mem::replace(&mut group.is_stepping_down, true) => {
                (active, false)
            }
            Some(_) => return,
        };
        step.send(channel, Effect::Turn(consumer, is_active));
    }
}
