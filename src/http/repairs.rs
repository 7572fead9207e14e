//! Routes for the repairs that may lose something. A GET says what would be done, and a POST does it.

use super::call::{Call, Host, are_most_members_down};
use super::json::joined;
use super::{Problem, Reply, replicas};
use axum::http::Method;
use lockstep_protocol::log::MetadataCommand;
use lockstep_protocol::peer::Status;
use lockstep_protocol::{GroupId, NodeId, Position};
use serde_json::json;
use std::collections::BTreeSet;

/// A node that has run for less than this may still be opening its replicas.
const OPENING_MILLIS: u64 = 30_000;

/// Gives a virtual host that has lost its majority a new Raft group, from the replica that has come furthest.
pub(super) async fn recover(call: Call, method: Method) -> Reply {
    let (host, operator, placements) = (call.host().await?, &call.api.operator, &call.metadata.placements);
    let (name, placement) = (&host.name, &placements.groups[&host.group]);
    check_is_lost(&call, &host).map_err(|cause| Problem::invalid(format!("vhost '{name}' {cause}")))?;
    let earlier = call.metadata.predecessors.get(&host.group).cloned().unwrap_or_default();
    let log_end = |node| status_of(&call, node, host.group).and_then(Status::log_end);
    let has_data = |node: NodeId| {
        log_end(node).is_some()
            || placement.settled.contains(&node) && status_of(&call, node, host.group).is_none()
            || call.report_of(node).is_some_and(|it| it.superseded.iter().any(|group| earlier.contains(group)))
    };
    let running = placements.members.all.keys().copied().filter(|node| call.report_of(*node).is_some());
    let node = running.max_by_key(|node| (has_data(*node), log_end(*node), placements.is_available(*node)));
    let node = node.filter(|node| !placements.members.all[node].is_absent);
    let node = node.ok_or_else(|| Problem::unavailable("the node that would take it has only just come back"))?;
    let survivor = operator.name_of(node);
    let (action, mut loss) = match has_data(node) {
        false => (
            format!("No node that is running has a replica of vhost '{name}', so it begins empty on node {survivor}. Its permissions, limits and links stay."),
            "All of its queues, exchanges, policies and messages are lost.".into(),
        ),
        true => (
            format!("Node {survivor} copies its replica of vhost '{name}', which needs room for the live messages, and serves the copy. The cluster then adds replicas again."),
            log_end(node).map_or("Whatever that replica lacks or has damaged is lost.".into(), |Position { index, .. }| {
                format!("Whatever was confirmed after log entry {index} is lost, and messages that were acked after it come again.")
            }) + " Mirrors' copies in it are promoted, and shovels from it may send some messages twice.",
        ),
    };
    loss += " A mirror of one of its queues begins afresh, so first promote any copy that may have more.";
    let lost = Vec::from_iter(placement.holders.iter().filter(|it| **it != node).map(|it| operator.name_of(*it)));
    if !lost.is_empty() {
        let others = lost.join(", ");
        loss += &format!(
            " The replicas on {others} are then deleted, so make sure that no silent node is only cut off and still has clients."
        );
    }
    let plan =
        json!({ "plan": format!("{}-{:x}", host.group, node.0), "node": survivor, "action": action, "loss": loss });
    carry_out(&call, method, plan, MetadataCommand::Recover { group: host.group, node }).await
}

fn status_of(call: &Call, node: NodeId, group: GroupId) -> Option<&Status> {
    call.report_of(node)?.replicas.iter().find(|(it, _)| *it == group).map(|(_, status)| status)
}

/// Refuses with the rest of a sentence about the virtual host, unless nothing but a recovery would bring it back.
fn check_is_lost(call: &Call, host: &Host) -> Result<(), String> {
    let (voters, members) = (replicas::voters(call, host.group), &call.metadata.placements.members.all);
    let can_vote = |status: &Status| !status.has_lost_log && !status.configuration.voters.is_empty();
    let is_sound = |node: &&NodeId| status_of(call, **node, host.group).is_some_and(can_vote);
    let is_recovering = call.metadata.predecessors.contains_key(&host.group);
    if call.is_led(host.group) || 2 * voters.iter().filter(is_sound).count() > voters.len() {
        return Err("has a majority of its replicas running, so it needs no recovery".into());
    } else if failing_entry(call, host.group).is_some() {
        return Err("is stopped by an entry; see `lockstep cluster set-aside --help`".into());
    } else if are_most_members_down(&call.nodes, &call.metadata) {
        return Err(
            "cannot be recovered while most members are down; start them, or see `lockstep recover --help`".into()
        );
    }
    for &node in voters.iter().filter(|node| !is_sound(node)) {
        let name = call.api.operator.name_of(node);
        match call.report_of(node) {
            Some(_) if is_recovering && status_of(call, node, host.group).is_none() => {
                return Err(format!(
                    "is being recovered by node {name}; if its log shows that it cannot, stop that node"
                ));
            }
            Some(report) if report.uptime_millis < OPENING_MILLIS => {
                return Err(format!(
                    "may come back, since node {name} has only just started; try again in half a minute"
                ));
            }
            None if members.get(&node).is_some_and(|member| !member.is_absent) => {
                return Err(format!(
                    "may come back, since node {name} has yet to be silent for four times --node-timeout"
                ));
            }
            _ => {}
        }
    }
    Ok(())
}

/// Has every replica pass over the entry at which they fail.
pub(super) async fn set_aside(call: Call, method: Method) -> Reply {
    let host = call.host().await?;
    let (name, group) = (&host.name, host.group);
    let none = || Problem::invalid(format!("no entry stops vhost '{name}'"));
    let index = failing_entry(&call, group).ok_or_else(none)?;
    // Its result may have reached clients, and the replicas would differ.
    if let Some((node, _)) = call.statuses(group).iter().find(|(_, it)| it.is_some_and(|it| it.applied >= index)) {
        return Err(Problem::invalid(format!(
            "node {node} has applied entry {index}, so the fault lies with the nodes that fail; replace their replicas"
        )));
    }
    let plan = json!({
        "plan": format!("{group}-{index}"),
        "entry": index,
        "action": format!("Every replica of vhost '{name}' passes over entry {index}, and keeps a copy of it as set-aside-{group}-{index} in its data directory."),
        "loss": "The entry is lost, with all that the clients of its node sent after it until that node's replica restarted. None of that had been confirmed.",
    });
    carry_out(&call, method, plan, MetadataCommand::SetAside { group, index }).await
}

fn failing_entry(call: &Call, group: GroupId) -> Option<u64> {
    let failing = call.reports().flat_map(|(_, report)| &report.failing_entries).filter(|(it, _)| *it == group);
    BTreeSet::from_iter(failing.map(|(_, index)| *index)).pop_first()
}

/// A POST has to name the plan that a GET has shown, so that nothing else is done if the cluster has changed since.
async fn carry_out(call: &Call, method: Method, plan: serde_json::Value, command: MetadataCommand) -> Reply {
    if method == Method::POST {
        if call.query.get("plan").is_none_or(|given| plan["plan"] != *given) {
            return Err(Problem::invalid("'plan' is not what would be done now; ask for the plan again"));
        }
        call.register(&[command]).await?;
    }
    call.one(joined(plan, json!({ "done": method == Method::POST })))
}
