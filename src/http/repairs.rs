//! Routes for the repairs that may lose something. A GET says what would be done, and a POST does it.

use super::call::Call;
use super::json::joined;
use super::{Problem, Reply, replicas};
use axum::http::Method;
use lockstep_protocol::log::MetadataCommand;
use lockstep_protocol::peer::Status;
use serde_json::json;
use std::collections::BTreeSet;

/// Gives a virtual host that has lost its majority a new Raft group, from the replica that has come furthest.
pub(super) async fn recover(call: Call, method: Method) -> Reply {
    let (host, operator, placements) = (call.host().await?, &call.api.operator, &call.metadata.placements);
    let (name, statuses, voters) = (&host.name, call.statuses(host.group), replicas::voters(&call, host.group));
    let status_of = |node| statuses.iter().find(|(name, _)| *name == operator.name_of(node)).and_then(|(_, it)| *it);
    let is_sound = |status: &Status| !status.configuration.voters.is_empty();
    if 2 * voters.iter().filter(|node| status_of(**node).is_some_and(is_sound)).count() > voters.len() {
        return Err(Problem::invalid(format!(
            "a majority of the replicas of vhost '{name}' is running, so it needs no recovery"
        )));
    } else if failing_entry(&call, host.group).is_some() {
        return Err(Problem::invalid(format!(
            "an entry stops vhost '{name}'; see `lockstep cluster set-aside --help`"
        )));
    }
    let holders = &placements.groups[&host.group].holders;
    let running = placements
        .members
        .all
        .keys()
        .copied()
        .filter(|it| placements.is_available(*it) && call.report_of(*it).is_some());
    let rank = |node: &_| (holders.contains(node), status_of(*node).map(|it| it.last_index), voters.contains(node));
    let node = running.max_by_key(rank).ok_or_else(|| Problem::unavailable("no node could take the virtual host"))?;
    let lost = Vec::from_iter(holders.iter().filter(|it| **it != node).map(|it| operator.name_of(*it)));
    let (survivor, others) = (operator.name_of(node), lost.join(", "));
    let (action, loss) = match (holders.contains(&node), status_of(node)) {
        (false, _) => (
            format!("No node that is running has a replica of vhost '{name}', so it begins empty on node {survivor}. Its permissions, limits and links stay."),
            "All of its queues, exchanges, policies and messages are lost.".into(),
        ),
        (true, status) => (
            format!("Node {survivor} copies its replica of vhost '{name}', which needs room for the live messages, and serves the copy. The cluster then adds replicas again."),
            status.map_or("Whatever is damaged in that replica is lost, and its log says how much.".into(), |status| {
                format!("Whatever was confirmed after log entry {} is lost, and messages that were acked after it come again.", status.last_index)
            }),
        ),
    };
    let discarded = if lost.is_empty() {
        String::new()
    } else {
        format!(" The replicas on {others} are deleted when those nodes are seen again.")
    };
    let plan = json!({ "plan": format!("{}-{:x}", host.group, node.0), "node": survivor, "action": action, "loss": loss + &discarded });
    carry_out(&call, method, plan, MetadataCommand::Recover { group: host.group, node }).await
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

fn failing_entry(call: &Call, group: lockstep_protocol::GroupId) -> Option<u64> {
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
