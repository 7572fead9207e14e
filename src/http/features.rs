//! RabbitMQ's feature flags and deprecated features, which tools look up before they rely on something.

use super::call::{Call, done};
use super::{Problem, Reply};
use serde_json::json;

/// Each is always enabled.
const FLAGS: [(&str, &str); 18] = [
    ("detailed_queues_endpoint", "The route queues/detailed"),
    ("drop_unroutable_metric", "Unroutable messages are counted"),
    ("empty_basic_get_metric", "Gets that find nothing are counted"),
    ("feature_flags_v2", "Feature flags can be listed"),
    ("implicit_default_bindings", "Every queue is bound to the default exchange"),
    ("maintenance_mode_status", "A node can be drained"),
    ("message_containers", "A message is stored in the protocol that it came by"),
    ("quorum_queue", "Replicated queues"),
    ("quorum_queue_non_voters", "A new replica catches up before it votes"),
    ("rabbit_exchange_type_local_random", "The exchange type x-local-random"),
    ("rabbitmq_4.0.0", "Clients written for RabbitMQ 4.0"),
    ("rabbitmq_4.1.0", "Clients written for RabbitMQ 4.1"),
    ("rabbitmq_4.2.0", "Clients written for RabbitMQ 4.2"),
    ("stream_filtering", "Readers of a stream can filter its messages"),
    ("stream_queue", "Streams"),
    ("stream_single_active_consumer", "Of the readers that share a name, one reads at a time"),
    ("user_limits", "Limits on a user's connections and channels"),
    ("virtual_host_metadata", "A virtual host's description, tags and default queue type"),
];

/// What RabbitMQ has deprecated, and whether it works here.
const DEPRECATED: [(&str, &str, bool); 6] = [
    ("amqp_address_v1", "The first format of AMQP 1.0 addresses", false),
    ("classic_queue_mirroring", "Policies with ha-mode; every queue is replicated without them", false),
    ("global_qos", "A prefetch limit that a channel's consumers share", true),
    ("management_metrics_collection", "Statistics in the HTTP API", true),
    ("ram_node_type", "Nodes that keep their metadata only in memory", false),
    ("transient_nonexcl_queues", "Queues that are neither durable nor exclusive", true),
];

pub(super) async fn flags(call: Call) -> Reply {
    call.list(FLAGS.map(|(name, description)| {
        json!({ "name": name, "desc": description, "doc_url": "", "state": "enabled", "stability": "required", "provided_by": "lockstep" })
    }))
}

pub(super) async fn enable(call: Call) -> Reply {
    match FLAGS.iter().any(|(name, _)| call.part("name") == Some(name)) {
        true => done(),
        false => Err(Problem::invalid(format!("the feature flag '{}' is unsupported", call.name("name")))),
    }
}

pub(super) async fn deprecated(call: Call) -> Reply {
    call.list(DEPRECATED.map(|(name, description, works)| {
        let (state, phase) = if works { ("permitted", "permitted_by_default") } else { ("denied", "removed") };
        json!({ "name": name, "desc": description, "doc_url": "", "state": state, "deprecation_phase": phase, "provided_by": "lockstep" })
    }))
}
