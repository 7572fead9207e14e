//! Gives each newcomer its share of the replicas, one at a time, while this node leads the cluster metadata.

use super::peers::survey;
use super::space::Space;
use crate::shared::context::Context;
use lockstep_protocol::log::{MetadataCommand, PlacementCommand, Standing};
use lockstep_protocol::machine::{Placement, Placements};
use lockstep_protocol::peer::{NodeReport, Question, Status};
use lockstep_protocol::{GroupId, Incarnation, NodeId};
use std::collections::BTreeMap;
use std::sync::Arc;
use tokio::time::sleep;

/// Traffic is measured over this many node timeouts, which is also the pause between two moves.
const PERIOD_TIMEOUTS: u32 = 2;

/// Less than this, stored or applied in a period, says little about a virtual host. Each counts as having it.
const BYTES_MIN: u64 = 1 << 20;

pub(crate) async fn balance(context: Arc<Context>) {
    let period = PERIOD_TIMEOUTS * context.settings.node_timeout;
    loop {
        context.directory.wait(|it| it.metadata.as_ref().filter(|it| is_due(&it.placements)).map(drop)).await;
        let leads = || context.replica(GroupId::METADATA).is_some_and(|replica| replica.leads());
        let before = if leads() { statuses(&context).await } else { None };
        sleep(period).await;
        let Some(before) = before.filter(|_| leads()) else { continue };
        let (after, space) = (statuses(&context).await, Space::survey(&context).await);
        let metadata = context.metadata().await;
        let Some((after, space)) = after.zip(space).filter(|_| is_due(&metadata.placements)) else { continue };
        let Some(command) = next_step(&metadata.placements, &weights(&before, &after), &space) else { continue };
        if let PlacementCommand::Move { group, from, to } = command {
            let (from, to, note) = (context.name_of(from), context.name_of(to), context.host_note(group));
            tracing::info!(
                "moving a replica of group {group} from node {from} to node {to}, which lacks its share{note}"
            );
        }
        context.register(&[MetadataCommand::Placements(command)]).await;
    }
}

fn is_due(placements: &Placements) -> bool {
    placements.newcomers.iter().any(|node| placements.is_available(*node))
        && placements.members.all.values().all(|member| member.is_absent || member.standing == Standing::Full)
        && placements.groups.values().all(|placement| !placement.is_moving || is_stuck(placements, placement))
}

/// Whether a move waits for a majority that is absent, and so must not hold up the others.
fn is_stuck(placements: &Placements, placement: &Placement) -> bool {
    2 * placement.settled.iter().filter(|node| placements.is_available(**node)).count() <= placement.settled.len()
}

type Statuses = BTreeMap<(GroupId, Incarnation), Status>;

/// Returns `None` while a node that counts as present does not answer, is drained or has an alarm.
async fn statuses(context: &Arc<Context>) -> Option<Statuses> {
    let (members, mut all) = (context.members(), Statuses::new());
    let reports = survey::<NodeReport>(context, Question::Node, |_| true, context.settings.node_timeout).await;
    for (name, report) in reports {
        if !members.all.get(&members.named(&name)?)?.is_absent {
            let report = report.filter(|it| !it.is_drained && !it.alarms.disk && !it.alarms.memory)?;
            all.extend(report.replicas.into_iter().map(|(group, status)| ((group, status.incarnation), status)));
        }
    }
    Some(all)
}

/// A virtual host's weight is its share of all traffic, plus its share of all stored bytes.
fn weights(before: &Statuses, after: &Statuses) -> BTreeMap<GroupId, f64> {
    let mut bytes = BTreeMap::<_, [u64; 2]>::new();
    for (key @ (group, _), status) in after.iter().filter(|((group, _), _)| *group != GroupId::METADATA) {
        let applied = before.get(key).map_or(0, |earlier| status.applied_bytes.saturating_sub(earlier.applied_bytes));
        let most = bytes.entry(*group).or_insert([BYTES_MIN; 2]);
        *most = [most[0].max(applied), most[1].max(status.stored_bytes)];
    }
    let totals = [0, 1].map(|kind| bytes.values().map(|it| it[kind] as f64).sum::<f64>());
    bytes.into_iter().map(|(group, it)| (group, it[0] as f64 / totals[0] + it[1] as f64 / totals[1])).collect()
}

/// Chooses the move to the lightest newcomer that evens the nodes' loads most, or else says that it has its share.
fn next_step(placements: &Placements, weights: &BTreeMap<GroupId, f64>, space: &Space) -> Option<PlacementCommand> {
    let held = || placements.groups.iter().filter_map(|(group, it)| Some((*group, it, *weights.get(group)?)));
    let loads = BTreeMap::from_iter(placements.members.all.keys().map(|node| {
        (*node, held().filter(|(_, it, _)| it.wanted.contains(node)).map(|(.., weight)| weight).sum::<f64>())
    }));
    let load = |node: &NodeId| loads.get(node).copied().unwrap_or(0.0);
    let newcomers = placements.newcomers.iter().copied().filter(|node| placements.is_available(*node));
    let to = newcomers.min_by(|left, right| load(left).total_cmp(&load(right)))?;
    let movable = held().filter(|(_, it, _)| {
        !it.is_moving && !it.wanted.contains(&to) && it.wanted.iter().all(|node| placements.is_available(*node))
    });
    let movable = movable.filter(|(group, ..)| space.fits(to, [*group]));
    let moves = movable.flat_map(|(group, it, weight)| it.wanted.iter().map(move |from| (group, *from, weight)));
    // A move closes connections, so it has to narrow the gap between its two nodes by a good part of its weight.
    let worthwhile = moves.filter(|(_, from, weight)| load(from) - load(&to) > 1.25 * weight);
    let gain = |(_, from, weight): &(GroupId, NodeId, f64)| weight * (load(from) - load(&to) - weight);
    let best = worthwhile.max_by(|left, right| gain(left).total_cmp(&gain(right)));
    Some(best.map_or(PlacementCommand::Filled(to), |(group, from, _)| PlacementCommand::Move { group, from, to }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use lockstep_protocol::log::{Members, Profile};

    /// The virtual hosts that a fourth node gets of these, which three nodes have.
    fn share(weights: &[f64]) -> Vec<u64> {
        let members = Members::founders((1..=3).map(|id| (NodeId(id), Profile::default())));
        let mut placements = Placements::found(members, (1..=weights.len() as u64).map(GroupId));
        placements.members.all.insert(NodeId(4), Default::default());
        placements.newcomers.insert(NodeId(4));
        let (weights, mut moved) = ((1..).map(GroupId).zip(weights.iter().copied()).collect(), Vec::new());
        while let Some(command) = next_step(&placements, &weights, &Space::default()) {
            placements.change(command.clone());
            if let PlacementCommand::Move { group, .. } = command {
                placements.change(PlacementCommand::Settled { group, revision: 1 });
                moved.push(group.0);
            }
        }
        moved
    }

    #[test]
    fn a_newcomer_gets_its_share_by_weight_and_no_move_is_made_for_nothing() {
        assert_eq!(share(&[1.0]), [0; 0]);
        assert_eq!(share(&[1.0; 8]).len(), 6);
        let uneven = share(&[1.0, 1.0, 20.0, 1.0, 20.0]);
        assert!([3, 5].contains(&uneven[0]) && uneven.iter().filter(|group| [3, 5].contains(group)).count() == 1);
    }
}
