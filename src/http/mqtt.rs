//! MQTT's sessions and retained messages.

use super::call::{Call, done};
use super::problem::committed;
use super::{Problem, Reply};
use lockstep_protocol::channel::Request;
use lockstep_protocol::checkpoint::MqttSession;
use lockstep_protocol::log::NEVER_EXPIRES;
use lockstep_protocol::machine::{Subject, VirtualHost};
use lockstep_protocol::message::{Message, Past, Properties, Property, Table};
use lockstep_protocol::topic::{RETAIN_HEADER, TOPIC_EXCHANGE, is_topic, key_of, session_queue};
use lockstep_protocol::{LogTime, Name};
use serde_json::{Value, json};

fn describe_session(virtual_host: &Name, state: &VirtualHost, client: &Name, session: &MqttSession) -> Value {
    let subscriptions = session.state.subscriptions.iter();
    let subscriptions =
        subscriptions.map(|(filter, options)| json!({ "filter": filter.to_text(), "qos": options.qos }));
    let queue = state.queue_info(&session_queue(client));
    json!({
        "vhost": virtual_host.to_text(),
        "name": client.to_text(),
        "user": session.user.to_text(),
        "connected": session.owner.is_some(),
        "expiry_interval": (session.expiry != NEVER_EXPIRES).then_some(session.expiry),
        "has_will": session.will.is_some(),
        "queue": queue.as_ref().map(|_| session_queue(client).to_text()),
        "messages": queue.map_or(0, |queue| queue.messages()),
        "subscription_count": session.state.subscriptions.len(),
        "subscriptions": Value::from_iter(subscriptions),
    })
}

pub(super) async fn sessions(call: Call) -> Reply {
    let states = call.states(Subject::MqttSessions).await?;
    call.list(states.iter().flat_map(|(host, state)| {
        state.mqtt_sessions().iter().map(move |(client, session)| describe_session(&host.name, state, client, session))
    }))
}

/// Deleting a session's queue ends the session, and takes the permission that this should.
pub(super) async fn delete_session(call: Call) -> Reply {
    let (host, client) = (call.host().await?, call.name("name"));
    if call.api.state(host.group, Subject::MqttSessions).await?.mqtt_sessions().get(&client).is_none() {
        return Err(Problem::missing(format!("client '{client}' has no session")));
    }
    call.perform(host, Request::DeleteQueue { name: session_queue(&client), if_unused: false, if_empty: false })
        .await?;
    done()
}

pub(super) async fn retained(call: Call) -> Reply {
    let states = call.states(Subject::Retained).await?;
    call.list(states.iter().flat_map(|(host, state)| {
        state.retained().iter().map(|(topic, message)| {
            json!({
                "vhost": host.name.to_text(),
                "name": topic.to_text(),
                "payload_bytes": message.body_len,
                "expires": message.expires != LogTime::NEVER,
            })
        })
    }))
}

/// Publishes an empty retained message, as a client of MQTT would.
pub(super) async fn clear_retained(call: Call) -> Reply {
    let (host, topic) = (call.host().await?, call.name("name"));
    if !is_topic(&topic) {
        return Err(Problem::invalid("a topic has 1 to 255 bytes, and no wildcard"));
    }
    let headers = Table::default().with_bool(RETAIN_HEADER, true);
    let properties = &Properties::default().with(Property::Headers, Some(headers.view().as_bytes())).to_bytes();
    let (exchange, routing_key) = (TOPIC_EXCHANGE.as_bytes(), &key_of(&topic));
    let message = Message { original: None, past: Past::None, exchange, routing_key, properties, body: b"" };
    committed(call.channel(host).await?.publish(&message)).await??;
    done()
}
