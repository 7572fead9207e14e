//! Routes for the nodes, and for their memory.

use super::call::Call;
use super::history::{Scope, WHOLE};
use super::json::joined;
use super::rates::key;
use super::statistics::{self, Kind, Statistics};
use super::{Problem, RABBITMQ_VERSION, Reply};
use lockstep_protocol::peer::NodeReport;
use serde_json::{Value, json};

/// The parts of an Erlang node's memory. They are zero here, and `rabbitmqadmin` fails if one is missing.
const ERLANG_MEMORY: &str = "connection_readers connection_writers connection_channels connection_other queue_procs \
    quorum_queue_procs quorum_queue_dlx_procs stream_queue_procs stream_queue_replica_reader_procs \
    stream_queue_coordinator_procs plugins metadata_store other_proc metrics mnesia quorum_ets metadata_store_ets \
    other_ets binary msg_index code atom allocated_unused reserved_unallocated";

pub(super) async fn list(call: Call) -> Reply {
    call.list(call.nodes.iter().map(|node| describe(&call, node)))
}

pub(super) async fn get(call: Call) -> Reply {
    call.one(describe(&call, find(&call)?))
}

pub(super) async fn memory(call: Call) -> Reply {
    call.one(json!({ "memory": find(&call)?.1.as_ref().map_or("not_available".into(), memory_in_bytes) }))
}

pub(super) async fn relative_memory(call: Call) -> Reply {
    let in_percent = |report: &NodeReport| {
        let history = (100 * report.process.history_bytes).div_ceil(report.resources.memory_used.max(1)).min(100);
        joined(parts_of_memory(history, 100), json!({ "total": 100 }))
    };
    call.one(json!({ "memory": find(&call)?.1.as_ref().map_or("not_available".into(), in_percent) }))
}

pub(super) fn statistics(call: &Call, name: &str, report: &NodeReport) -> Statistics {
    call.statistics((Scope::Node(key(name)), WHOLE), &statistics::of_node(report))
}

fn find(call: &Call) -> Reply<&(String, Option<NodeReport>)> {
    let name = call.name("name");
    let found = call.nodes.iter().find(|(node, _)| node.as_bytes() == &*name);
    found.ok_or_else(|| Problem::missing(format!("no node '{name}'")))
}

fn memory_in_bytes(report: &NodeReport) -> Value {
    let used = report.resources.memory_used;
    let total = json!({ "strategy": "rss", "total": { "rss": used, "allocated": used, "erlang": 0 } });
    joined(parts_of_memory(report.process.history_bytes, used), total)
}

fn parts_of_memory(history: u64, total: u64) -> Value {
    let known = [("mgmt_db", history), ("other_system", total.saturating_sub(history))];
    ERLANG_MEMORY.split_whitespace().map(|part| (part, 0)).chain(known).collect()
}

fn describe(call: &Call, (name, report): &(String, Option<NodeReport>)) -> Value {
    let is_drained = report.as_ref().is_some_and(|report| report.is_drained);
    let known = json!({ "name": name, "type": "disc", "running": report.is_some(), "being_drained": is_drained, "partitions": [] });
    let Some(report) = report else { return known };
    let reported = json!({
        "version": report.version,
        "rabbitmq_version": RABBITMQ_VERSION,
        "os_pid": report.process_id.to_string(),
        "uptime": report.uptime_millis,
        "mem_limit": report.resources.memory_max,
        "mem_alarm": report.alarms.memory,
        "mem_calculation_strategy": "rss",
        "memory": call.flag("memory").then(|| memory_in_bytes(report)),
        "disk_free_limit": report.resources.disk_free_min,
        "disk_free_alarm": report.alarms.disk,
        "certificate_expiry": report.certificate_expiry,
        "certificate_alarm": report.certificate_alarm,
        "sockets_total": report.connections_max,
        "fd_total": report.process.files_max,
        "processors": report.process.processors,
        "enabled_plugins": [],
        "rates_mode": "basic",
        // Some tools need these fields, which mean nothing here.
        "run_queue": 0, "proc_total": 0,
    });
    let statistics = statistics(call, name, report);
    [reported, statistics.describe(Kind::Resources), statistics.describe(Kind::Churn)].into_iter().fold(known, joined)
}
