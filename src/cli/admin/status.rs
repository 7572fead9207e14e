//! `lockstep status` and `lockstep quorum-status`.

use super::output::{self, cell};
use super::{Client, Done};
use indicatif::{HumanBytes, HumanDuration};
use serde_json::{Value, json};
use std::io::{Write, stdout};
use std::time::Duration;

const FINDINGS_SHOWN_MAX: usize = 20;

pub(super) fn cluster(client: &Client) -> Done {
    let (overview, mut nodes, groups) =
        (client.get(&["overview"])?, client.get(&["nodes"])?, client.get(&["replicas"])?);
    let findings = client.get(&["findings"])?;
    let verdict = match output::rows(&findings).any(|finding| finding["severity"] == "error") {
        true => Err("the cluster is not serving all of its clients".into()),
        false => Ok(()),
    };
    if client.wants_json {
        return output::json(
            &json!({ "overview": overview, "nodes": nodes, "replicas": groups, "findings": findings }),
        )
        .and(verdict);
    }
    let (groups, shown) =
        (groups.as_array().ok_or("it is not Lockstep")?, |pointer| overview.pointer(pointer).map_or("-".into(), cell));
    writeln!(stdout(), "Cluster {}, as node {} sees it\n", shown("/cluster_name"), shown("/node"))?;
    let leads = |group: &&Value, node: Option<&Value>| {
        let replicas = output::rows(&group["replicas"]);
        replicas.filter(|it| it["role"] == "leader").any(|it| node.is_none_or(|node| it["node"] == *node))
    };
    for node in nodes.as_array_mut().into_iter().flatten() {
        let size = |key| node[key].as_u64().map(|bytes| HumanBytes(bytes).to_string());
        *node = json!({
            "name": node["name"], "running": node["running"], "version": node["version"], "connections": node["sockets_used"],
            "memory": size("mem_used"), "disk": size("disk_free"),
            "uptime": node["uptime"].as_u64().map(|millis| HumanDuration(Duration::from_millis(millis)).to_string()),
            "leads": groups.iter().filter(|group| group["vhost"].is_string() && leads(group, Some(&node["name"]))).count(),
        });
    }
    let columns = [
        ("NODE", "/name"),
        ("RUNNING", "/running"),
        ("VERSION", "/version"),
        ("UPTIME", "/uptime"),
        ("LEADS", "/leads"),
        ("CONNECTIONS", "/connections"),
        ("MEMORY", "/memory"),
        ("DISK FREE", "/disk"),
    ];
    output::table(&nodes, &columns)?;
    let [queues, consumers] = ["/object_totals/queues", "/object_totals/consumers"].map(shown);
    let [ready, delayed, unacked] = ["messages_ready", "messages_delayed", "messages_unacknowledged"]
        .map(|key| cell(&overview["queue_totals"][key]));
    let dead = overview["queue_totals"]["messages_dlx"].as_u64().filter(|count| *count > 0);
    let dead = dead.map_or(String::new(), |count| format!(", {count} dead letters waiting for their exchange"));
    let [published, delivered] =
        ["/message_stats/publish_details/rate", "/message_stats/deliver_details/rate"].map(shown);
    writeln!(stdout(), "\nQueues: {queues}; consumers: {consumers}")?;
    writeln!(
        stdout(),
        "Messages: {ready} ready, {delayed} delayed, {unacked} unacked{dead}; {published} in and {delivered} out a second"
    )?;
    let alarms = output::rows(&overview["alarms"]).map(|alarm| {
        let reason = alarm.get("reason").map_or(String::new(), |reason| format!(" ({})", cell(reason)));
        format!("{} on {}{reason}", cell(&alarm["resource"]), cell(&alarm["node"]))
    });
    let leaderless = groups.iter().filter(|group| !leads(group, None)).count();
    let alarms: Vec<_> =
        alarms.chain((leaderless > 0).then(|| format!("no leader in {leaderless} of the Raft groups"))).collect();
    writeln!(stdout(), "Alarms: {}", if alarms.is_empty() { "none".into() } else { alarms.join(", ") })?;
    for finding in output::rows(&findings).take(FINDINGS_SHOWN_MAX) {
        let [severity, cause, step] = ["severity", "cause", "next_step"].map(|key| cell(&finding[key]));
        writeln!(stdout(), "\n{severity}: {}: {cause}\n  {step}", place_of(finding))?;
    }
    if let more @ 1.. = output::rows(&findings).count().saturating_sub(FINDINGS_SHOWN_MAX) {
        writeln!(stdout(), "\nThere are {more} more findings, which --json lists.")?;
    }
    verdict
}

pub(super) fn place_of(finding: &Value) -> String {
    let named = |key: &str| finding[key].as_str().filter(|name| !name.is_empty()).map(|_| cell(&finding[key]));
    let place = [named("name"), named("vhost").map(|host| format!("vhost {host}"))];
    Vec::from_iter(place.into_iter().flatten()).join(" in ")
}

pub(super) fn quorum(client: &Client, queue: &str) -> Done {
    let mut status = client.get(&["queues", client.home(), queue, "replicas"])?;
    let columns = [
        ("node", "/node"),
        ("role", "/role"),
        ("membership", "/membership"),
        ("last_term", "/last_term"),
        ("last_index", "/last_index"),
        ("last_written", "/last_written"),
        ("last_applied", "/last_applied"),
        ("commit_index", "/commit_index"),
        ("snapshot_index", "/snapshot_index"),
        ("term", "/term"),
        ("machine_version", "/machine_version"),
        ("digest", "/digest"),
    ];
    for row in status["replicas"].as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut) {
        row.retain(|key, _| columns.iter().any(|(column, _)| column == key));
    }
    client.show(&status["replicas"], &columns)?;
    match (cell(&status["verdict"]), client.wants_json) {
        (verdict, _) if status["agreement"] == "diverged" => Err(verdict.into()),
        (verdict, true) => Ok(writeln!(std::io::stderr(), "{verdict}")?),
        (verdict, false) => Ok(writeln!(stdout(), "\n{verdict}")?),
    }
}
