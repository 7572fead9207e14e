//! What is wrong with the nodes and their replicas.

use super::Finding;
use super::Severity::{Error, Warning};
use crate::clock::wall_millis;
use crate::http::call::{are_most_members_down, statuses};
use crate::http::history::{Scope, WHOLE};
use crate::http::{Api, rates, statistics};
use lockstep_actors::operator::Answers;
use lockstep_protocol::machine::Metadata;
use lockstep_protocol::peer::NodeReport;

pub(super) const NO_LEADER: &str = "no_leader";
pub(super) const ENTRY_FAILING: &str = "entry_failing";

/// The free space is projected from its change over this time.
const DISK_TREND_MILLIS: u64 = 300_000;
const CERTIFICATE_DAYS_MIN: u64 = 14;

/// The reports are not of one instant, so a replica that is fewer entries behind may be keeping up.
const LAG_MAX: u64 = 10_000;

pub(super) fn findings(api: &Api, nodes: &Answers<NodeReport>, metadata: &Metadata) -> Vec<Finding> {
    let mut found = Vec::new();
    for (node, report) in nodes {
        let mut note =
            |severity, kind, cause: &str, step| found.push(Finding::new(severity, kind, node, cause.into(), step));
        let Some(report @ NodeReport { resources, alarms, .. }) = report else {
            let step = "Start it again. If it is gone for good, start a new node in its place, and remove it in the cluster's view or with `lockstep cluster remove`.";
            let risk = if has_no_spare(nodes, metadata, node) { " One more failure may lose a majority." } else { "" };
            note(Warning, "node_down", &format!("The node does not answer.{risk}"), step);
            continue;
        };
        let more_disk = "Drain or limit the longest queues and streams, or add space.";
        let earlier =
            api.rates.earlier((Scope::Node(rates::key(node)), WHOLE), &statistics::of_node(report), DISK_TREND_MILLIS);
        let used = earlier.map_or(0, |earlier| earlier("disk_free").saturating_sub(resources.disk_free));
        let left = resources.disk_free.saturating_sub(resources.disk_free_min);
        if alarms.disk {
            note(Error, "disk_alarm", "The node is low on disk space, so publishers are blocked.", more_disk);
        } else if let Some(minutes @ ..60) = left.saturating_mul(DISK_TREND_MILLIS / 60_000).checked_div(used) {
            note(
                Warning,
                "disk_filling",
                &format!("At this rate, publishers are blocked in {minutes} minutes."),
                more_disk,
            );
        }
        if alarms.memory {
            let step = "Drain the longest queues, or raise --memory-limit.";
            note(Error, "memory_alarm", "The node is low on memory, so publishers are blocked.", step);
        }
        for (plugin, cause) in &report.plugin_troubles {
            let step = "Look for the plugin in the node's log, and at whatever it depends on.";
            note(Warning, "plugin_unhealthy", &format!("The plugin '{plugin}' is in trouble: {cause}"), step);
        }
        let now = wall_millis() / 1000;
        let days = report.certificate_expiry.map(|expiry| expiry.saturating_sub(now) / 86_400);
        let ending = days
            .filter(|days| *days < CERTIFICATE_DAYS_MIN)
            .map(|days| format!("The certificate ends in {days} days."));
        if let Some(cause) = report.certificate_alarm.clone().or(ending) {
            note(
                Warning,
                "certificate",
                &cause,
                "Replace the certificate's files. The node reads them again by itself.",
            );
        }
    }
    for (name, host) in &metadata.virtual_hosts {
        let replicas = Vec::from_iter(
            statuses(nodes, metadata, host.group).into_iter().filter_map(|(node, it)| Some((node, it?))),
        );
        let mut failing = nodes.iter().flat_map(|(_, report)| report).flat_map(|report| &report.failing_entries);
        if let Some((_, index)) = failing.find(|(group, _)| *group == host.group) {
            let cause = format!("Applying log entry {index} fails, so the virtual host keeps restarting.");
            let step = "Set the entry aside, in the cluster's view or with `lockstep cluster set-aside`.";
            found.push(Finding::new(Error, ENTRY_FAILING, "", cause, step).within(name));
            continue;
        }
        let Some((_, leader)) = replicas.iter().find(|(node, it)| it.leader.as_deref() == Some(node)) else {
            let step = match are_most_members_down(nodes, metadata) {
                true => "Start the nodes that are down. If most members are lost, see `lockstep recover --help`.",
                false => {
                    "Start its nodes that are down. If they are lost, recover it in the cluster's view or with `lockstep cluster recover`."
                }
            };
            found.push(Finding::new(Error, NO_LEADER, "", "The virtual host has no leader.".into(), step).within(name));
            continue;
        };
        if let Some(placement) = metadata.placements.groups.get(&host.group)
            && placement.wanted.len() < placement.count.into()
            && metadata.placements.members.all.len() > 1
        {
            let cause = format!("The virtual host has {} of its {} replicas.", placement.wanted.len(), placement.count);
            let step = "Start or add a node, or ask for fewer with `lockstep vhosts add --replicas`.";
            found.push(Finding::new(Warning, "replicas_missing", "", cause, step).within(name));
        }
        for (node, status) in &replicas {
            let cause = match leader.applied.saturating_sub(status.applied) {
                _ if status.is_diverged => "The node's replica differs from the others, and is being repaired.".into(),
                lag @ LAG_MAX.. => format!("The node's replica is {lag} entries behind."),
                _ => continue,
            };
            let step = "It catches up by itself. If it does not, look at that node's disk, network and log.";
            found.push(Finding::new(Warning, "replica_lagging", node, cause, step).within(name));
        }
    }
    found
}

/// Whether a virtual host with a replica on this node has just a majority left.
fn has_no_spare(nodes: &Answers<NodeReport>, metadata: &Metadata, down: &str) -> bool {
    metadata.virtual_hosts.values().map(|host| statuses(nodes, metadata, host.group)).any(|replicas| {
        let answering = replicas.iter().filter(|(_, status)| status.is_some()).count();
        answering == replicas.len() / 2 + 1 && replicas.iter().any(|(node, _)| *node == down)
    })
}
