//! Routes for each Raft group's replicas, and whether they agree.

use super::Reply;
use super::call::Call;
use super::json::joined;
use lockstep_protocol::peer::Status;
use lockstep_protocol::{GroupId, NodeId};
use serde_json::{Value, json};
use std::collections::BTreeSet;

/// Lists the Raft groups. The metadata group comes first, with no virtual host.
pub(super) async fn list(call: Call) -> Reply {
    let hosts = call.metadata.virtual_hosts.iter().map(|(name, host)| (Some(name.to_text()), host.group));
    let groups = [(None, GroupId::METADATA)].into_iter().chain(hosts);
    call.list(groups.map(|(vhost, group)| joined(json!({ "vhost": vhost }), describe(&call, group))))
}

/// Returns a Raft group's voters, according to the replica with the highest commit index.
pub(super) fn voters(call: &Call, group: GroupId) -> BTreeSet<NodeId> {
    let known = call.statuses(group).into_iter().filter_map(|(_, status)| status);
    match known.filter(|status| !status.configuration.voters.is_empty()).max_by_key(|status| status.committed) {
        Some(status) => status.configuration.voters.clone(),
        None => call.metadata.placements.groups.get(&group).map(|it| it.settled.clone()).unwrap_or_default(),
    }
}

/// Whether some Raft group would have no majority without the member.
pub(super) fn is_critical(call: &Call, member: &str) -> bool {
    call.metadata.placements.groups.keys().any(|group| {
        let voters = Vec::from_iter(voters(call, *group).into_iter().map(|node| call.api.operator.name_of(node)));
        let mut others = call.statuses(*group);
        others.retain(|(node, status)| {
            *node != member && voters.iter().any(|voter| voter == node) && status.is_some_and(|it| it.is_serving)
        });
        voters.iter().any(|voter| voter == member) && others.len() <= voters.len() / 2
    })
}

/// Returns how many committed entries each replica has yet to apply.
pub(super) fn lags(statuses: &[(&str, Option<&Status>)]) -> Vec<Option<u64>> {
    let committed = statuses.iter().filter_map(|(_, status)| Some((*status)?.committed)).max().unwrap_or(0);
    statuses.iter().map(|(_, status)| status.map(|status| committed.saturating_sub(status.applied))).collect()
}

pub(super) fn describe(call: &Call, group: GroupId) -> Value {
    let statuses = call.statuses(group);
    let voters = Vec::from_iter(voters(call, group).into_iter().map(|node| call.api.operator.name_of(node)));
    let rows = statuses.iter().zip(lags(&statuses)).map(|(&(node, status), lag)| {
        let role = match status {
            None => "unreachable",
            Some(status) if status.leader.as_deref() == Some(node) => "leader",
            Some(Status { leader: None, .. }) => "candidate",
            Some(_) => "follower",
        };
        let agreed = status.and_then(|status| status.agreed);
        json!({
            "node": node,
            "role": role,
            "membership": if voters.iter().any(|voter| voter == node) { "voter" } else { "learner" },
            "last_term": status.map(|status| status.last_term),
            "last_index": status.map(|status| status.last_index),
            "last_written": status.map(|status| status.last_written),
            "last_applied": status.map(|status| status.applied),
            "commit_index": status.map(|status| status.committed),
            "snapshot_index": agreed.map(|checkpoint| checkpoint.position.index),
            "term": status.map(|status| status.term),
            "machine_version": status.map(|status| status.machine_version),
            "digest": agreed.map(|checkpoint| format!("{:032x}", checkpoint.digest.0)),
            "lag": lag,
        })
    });
    let (agreement, verdict) = judge(&statuses);
    json!({ "agreement": agreement, "verdict": verdict, "replicas": Value::from_iter(rows) })
}

/// Returns whether the replicas agree, as a word for programs and a sentence for people.
fn judge(statuses: &[(&str, Option<&Status>)]) -> (&'static str, String) {
    let named = |is_meant: &dyn Fn(Option<&Status>) -> bool| {
        statuses.iter().filter(|(_, status)| is_meant(*status)).map(|(node, _)| *node).collect::<Vec<_>>().join(", ")
    };
    let checkpoints = || statuses.iter().filter_map(|(_, status)| (*status)?.agreed);
    let latest = checkpoints().max_by_key(|checkpoint| checkpoint.position.index);
    let differs = |status: &Status| {
        status.is_diverged
            || status.agreed.zip(latest).is_some_and(|(own, it)| own.position == it.position && own.digest != it.digest)
    };
    let odd = named(&|status| status.is_some_and(differs));
    if !odd.is_empty() {
        return ("diverged", format!("The replicas do not agree: {odd} differs, and is being repaired."));
    }
    let Some(latest) = latest else {
        let verdict = "The replicas have not compared their states yet; they do so within seconds of a change.";
        return ("unknown", verdict.into());
    };
    let (index, level) = (latest.position.index, named(&|status| status.is_some_and(|it| it.agreed == Some(latest))));
    let behind = named(&|status| status.is_some_and(|it| it.agreed != Some(latest)));
    let absent = named(&|status| status.is_none());
    if behind.is_empty() && absent.is_empty() {
        return ("agreed", format!("All replicas agree: they had the same digest at entry {index}."));
    }
    let rest =
        [("Not there yet", behind), ("Not answering", absent)].into_iter().filter(|(_, nodes)| !nodes.is_empty());
    let rest: String = rest.map(|(state, nodes)| format!(" {state}: {nodes}.")).collect();
    ("partial", format!("No replica is known to differ. Agreed at entry {index}: {level}.{rest}"))
}
