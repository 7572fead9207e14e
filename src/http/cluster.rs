//! Routes for the cluster's members and the placement of replicas. A move is answered with 202 and goes on by itself.

use super::call::{Call, are_most_members_down, done};
use super::{Problem, Reply, replicas};
use axum::http::{Method, StatusCode};
use axum::response::IntoResponse;
use lockstep_protocol::log::{MetadataCommand, PlacementCommand, Standing};
use lockstep_protocol::machine::Placement;
use lockstep_protocol::peer::NodeReport;
use lockstep_protocol::{GroupId, NodeId};
use serde_json::{Value, json};
use std::collections::BTreeSet;

pub(super) async fn get(call: Call) -> Reply {
    let (members, placements) = (call.api.operator.members(), &call.metadata.placements.groups);
    let nodes = members.labelled().into_iter().map(|(name, id)| {
        let (member, report) = (&members.all[&id], call.report_of(id));
        let replicas = || report.iter().flat_map(|it| &it.replicas).filter(|(group, _)| *group != GroupId::METADATA);
        let state = match member.standing {
            Standing::Leaving => "leaving",
            _ if report.is_none() => "down",
            Standing::Joining => "joining",
            Standing::Full if report.is_some_and(|report| report.is_drained) => "drained",
            Standing::Full => "running",
        };
        let held = placements.iter().filter(|(group, it)| **group != GroupId::METADATA && it.wanted.contains(&id));
        json!({
            "state": state,
            "address": member.profile.address,
            "machine_version": member.profile.machine_version,
            "replicas": held.count(),
            "leads": replicas().filter(|(_, status)| status.leader.as_ref() == Some(&name)).count(),
            "connections": report.map(|report| report.connections),
            "relayed": report.map(|report| report.relayed),
            "awaits_share": call.metadata.placements.newcomers.contains(&id),
            "plugins": call.metadata.plugins.by_node.get(&id).cloned().unwrap_or_default(),
            "name": name, })
    });
    let moving = placements.iter().filter(|(_, placement)| placement.is_moving);
    call.one(json!({
        "machine_version": members.machine_version,
        "required_plugins": call.metadata.plugins.required,
        "nodes": Value::from_iter(nodes),
        "moves": Value::from_iter(moving.map(|(group, placement)| describe_move(&call, *group, placement))),
    }))
}

fn describe_move(call: &Call, group: GroupId, placement: &Placement) -> Value {
    let (statuses, name_of) = (call.statuses(group), |node: &NodeId| call.api.operator.name_of(*node));
    let lags = replicas::lags(&statuses);
    let arriving = placement.wanted.difference(&placement.settled).map(name_of).map(|name| {
        let place = statuses.iter().position(|(node, _)| *node == name);
        let fetched = place.and_then(|place| statuses[place].1?.fetched);
        json!({
            "node": name,
            "lag": place.and_then(|place| lags[place]),
            "fetched_bytes": fetched.map(|(done, _)| done),
            "snapshot_bytes": fetched.map(|(_, total)| total),
        })
    });
    json!({
        "vhost": call.metadata.name_of(group).map(|name| name.to_text()),
        "to": Value::from_iter(arriving),
        "from": Value::from_iter(placement.holders.difference(&placement.wanted).map(name_of)),
    })
}

pub(super) async fn remove(call: Call) -> Reply {
    let node = call.member()?;
    let mut after = call.metadata.placements.clone();
    after.change(PlacementCommand::Remove(node));
    if after.members.all.get(&node).is_some_and(|member| member.standing != Standing::Leaving) {
        return Err(Problem::invalid("it is the cluster's only member"));
    }
    for (group, placement) in &after.groups {
        let mut wanted = placement.wanted.clone();
        if wanted.remove(&node) || placement.holders.contains(&node) {
            call.check_majorities(*group, &wanted)?;
        }
    }
    call.change(PlacementCommand::Remove(node)).await
}

pub(super) async fn place(call: Call, method: Method) -> Reply {
    let (group, node, placements) = (call.host().await?.group, call.member()?, &call.metadata.placements);
    let (name, mut wanted) = (call.name("name"), placements.groups[&group].wanted.clone());
    let command = match method {
        Method::PUT if !wanted.insert(node) => return done(),
        Method::PUT if !placements.is_available(node) || call.report_of(node).is_none() => {
            return Err(Problem::invalid(format!("node {name} is down, joining or leaving")));
        }
        Method::PUT => PlacementCommand::AddReplica { group, node },
        _ if !wanted.remove(&node) => {
            return Err(Problem::missing(format!("node {name} has no replica of it that is to stay")));
        }
        _ => PlacementCommand::RemoveReplica { group, node },
    };
    call.check_majorities(group, &wanted)?;
    call.change(command).await
}

pub(super) async fn rebalance(call: Call) -> Reply {
    let members = &call.metadata.placements.members;
    for (node, member) in &members.all {
        let obstacle = match member.standing {
            Standing::Joining => "is still joining",
            Standing::Leaving => "is still leaving",
            Standing::Full if member.is_absent || call.report_of(*node).is_none() => {
                "is down, or has only just returned"
            }
            Standing::Full => continue,
        };
        return Err(Problem::invalid(format!("node {} {obstacle}; see `lockstep cluster`", members.label(*node))));
    }
    call.change(PlacementCommand::Rebalance).await
}

pub(super) async fn drain(call: Call, method: Method) -> Reply {
    match call.api.operator.drain(call.member()?, method == Method::PUT).await {
        true => done(),
        false => Err(Problem::unavailable(format!("node {} does not answer", call.name("name")))),
    }
}

pub(super) async fn waive(call: Call, method: Method) -> Reply {
    let name = call.name("name").to_text();
    if !call.metadata.plugins.by_node.values().any(|names| names.contains(&name)) {
        let name = call.name("name");
        return Err(Problem::missing(format!("no member runs a plugin '{name}' that could be required")));
    }
    call.register(&[MetadataCommand::WaivePlugin { name, is_waived: method == Method::PUT }]).await.and(done())
}

impl Call {
    /// Returns the member that the path names.
    fn member(&self) -> Reply<NodeId> {
        let (name, mut members) = (self.name("name"), self.api.operator.members().labelled().into_iter());
        let found = members.find(|(label, _)| label.as_bytes() == &*name).map(|(_, node)| node);
        found.ok_or_else(|| Problem::missing(format!("no node '{name}'")))
    }

    pub(super) fn report_of(&self, node: NodeId) -> Option<&NodeReport> {
        let name = self.api.operator.name_of(node);
        self.nodes.iter().find(|(other, _)| *other == name)?.1.as_ref()
    }

    /// Refuses a move for which the old or new replicas lack a majority. The leader would just wait, and not say why.
    pub(super) fn check_majorities(&self, group: GroupId, wanted: &BTreeSet<NodeId>) -> Reply<()> {
        let whose = self.metadata.name_of(group).map_or("the cluster".into(), |name| format!("vhost '{name}'"));
        if wanted.is_empty() {
            return Err(Problem::invalid(format!("{whose} would have no replica left")));
        }
        let voters = replicas::voters(self, group);
        for (voters, verb) in [(&voters, "has"), (wanted, "would have")] {
            let down = voters.iter().filter(|node| self.report_of(**node).is_none());
            let down = Vec::from_iter(down.map(|node| self.api.operator.name_of(*node)));
            if voters.len() - down.len() <= voters.len() / 2 {
                let (count, down) = (voters.len(), down.join(", "));
                let command =
                    if are_most_members_down(&self.nodes, &self.metadata) { "recover" } else { "cluster recover" };
                return Err(Problem::invalid(format!(
                    "{whose} {verb} no majority: of its replicas ({count}), these are down: {down}; start them, or if they are lost see `lockstep {command} --help`"
                )));
            }
        }
        Ok(())
    }

    async fn change(&self, command: PlacementCommand) -> Reply {
        self.register(&[MetadataCommand::Placements(command)]).await.map(|()| StatusCode::ACCEPTED.into_response())
    }
}
