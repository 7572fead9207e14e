//! Whether a node has the disk space for more replicas. One that fills its disk blocks the whole cluster's publishers.

use super::peers::survey;
use crate::shared::context::Context;
use lockstep_protocol::log::PlacementCommand;
use lockstep_protocol::machine::Placements;
use lockstep_protocol::peer::{NodeReport, Question};
use lockstep_protocol::{GroupId, NodeId};
use std::collections::BTreeMap;
use std::sync::Arc;

#[derive(Default)]
pub(super) struct Space {
    /// What each node that has answered may write before its disk alarm.
    room: BTreeMap<NodeId, u64>,
    /// The size of each Raft group's largest replica.
    stored: BTreeMap<GroupId, u64>,
}

impl Space {
    /// Returns `None` while a member that counts as present does not answer.
    pub async fn survey(context: &Arc<Context>) -> Option<Self> {
        let (members, mut space) = (context.members(), Self::default());
        let reports = survey::<NodeReport>(context, Question::Node, |_| true, context.settings.node_timeout).await;
        for (node, report) in reports.into_iter().filter_map(|(name, report)| members.named(&name).zip(report)) {
            space.room.insert(node, report.resources.disk_free.saturating_sub(report.resources.disk_free_min));
            for (group, status) in report.replicas {
                let largest = space.stored.entry(group).or_default();
                *largest = status.stored_bytes.max(*largest);
            }
        }
        members.all.iter().all(|(node, member)| member.is_absent || space.room.contains_key(node)).then_some(space)
    }

    pub fn fits(&self, node: NodeId, groups: impl IntoIterator<Item = GroupId>) -> bool {
        let bytes: u64 = groups.into_iter().filter_map(|group| self.stored.get(&group)).sum();
        bytes + bytes / 4 <= self.room.get(&node).copied().unwrap_or(0)
    }

    /// Whether the nodes that would take over an absent node's replicas have room for them, and for those on their way.
    pub fn fits_replacement(&self, before: &Placements, absent: NodeId) -> bool {
        let mut after = before.clone();
        after.change(PlacementCommand::Replace(absent));
        after.members.all.keys().all(|node| {
            let coming = after.groups.iter().filter(|(_, it)| it.wanted.contains(node) && !it.settled.contains(node));
            let coming = Vec::from_iter(coming.map(|(group, _)| *group));
            coming.iter().all(|group| before.groups[group].wanted.contains(node)) || self.fits(*node, coming)
        })
    }
}
