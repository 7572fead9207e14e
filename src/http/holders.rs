//! Which members hold a group, and what each has said of its replica.

use lockstep_actors::operator::Answers;
use lockstep_protocol::GroupId;
use lockstep_protocol::machine::{Metadata, Placements};
use lockstep_protocol::peer::{NodeReport, Status};

/// Each member that holds the group, with how its replica is if it has said.
pub(super) fn statuses<'a>(
    nodes: &'a Answers<NodeReport>,
    metadata: &Metadata,
    group: GroupId,
) -> Vec<(&'a str, Option<&'a Status>)> {
    let find = |replicas: &'_ [(GroupId, Status)]| replicas.binary_search_by_key(&group, |(group, _)| *group).ok();
    let Placements { members, groups: placements } = &metadata.placements;
    let holders = placements.get(&group).map(|it| Vec::from_iter(it.holders.iter().map(|node| members.label(*node))));
    nodes
        .iter()
        .filter(|(node, _)| holders.as_ref().is_none_or(|holders| holders.contains(node)))
        .map(|(node, report)| (&**node, report.as_ref().and_then(|it| Some(&it.replicas[find(&it.replicas)?].1))))
        .collect()
}
