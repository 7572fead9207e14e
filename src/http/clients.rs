//! Routes for connections, channels, sessions and consumers, gathered from all nodes that answer.

use super::call::{Call, Host, blocking, done};
use super::history::Scope;
use super::json::joined;
use super::listing::{Lazy, Row};
use super::rates::{client_key, key};
use super::statistics::{self, Kind};
use super::{Problem, Reply, json, login::Rank, offsets};
use axum::http::HeaderMap;
use lockstep_protocol::peer::{ChannelReport, ConnectionFacts, ConnectionReport, Protocol, SessionReport};
use lockstep_protocol::{Name, machine::Subject};
use serde_json::{Value, json};

/// A connection's report, with the name of its node.
type Located = (String, ConnectionReport);

impl Call {
    /// Returns the connections that match the path. Without the monitoring tag, a caller sees only their own.
    pub async fn connections(&self, with_channels: bool) -> Reply<Vec<Located>> {
        if self.part("vhost").is_some() && !self.caller.is(Rank::Monitoring) {
            self.host().await?;
        }
        let mut connections = all_connections(self, with_channels).await;
        connections.retain(|(_, ConnectionReport { facts, .. })| {
            (self.caller.is(Rank::Monitoring) || facts.user == self.caller.authenticated.user)
                && self.matches("vhost", &facts.virtual_host)
                && self.matches("user", &facts.user)
                && self.part("name").is_none_or(|name| name == facts.name())
        });
        match self.part("name").filter(|_| connections.is_empty()) {
            Some(name) => Err(Problem::missing(format!("no connection '{}'", Name::from(name)))),
            None => Ok(connections),
        }
    }
}

pub(super) async fn connections(call: Call) -> Reply {
    let connections = call.connections(false).await?;
    blocking(move || call.list(connections.iter().map(|it| Lazy(it.1.facts.name(), || describe_connection(&call, it)))))
        .await
}

pub(super) async fn connection(call: Call) -> Reply {
    call.one(describe_connection(&call, &call.connections(false).await?[0]))
}

/// The reason can be in the query too, since a browser sends no header that is not Latin-1.
pub(super) async fn close(call: Call, headers: HeaderMap) -> Reply {
    let connections = call.connections(false).await?;
    let is_own = |(_, report): &Located| report.facts.user == call.caller.authenticated.user;
    let names_another = !call.matches("user", &call.caller.authenticated.user) || !connections.iter().all(is_own);
    if names_another && !call.caller.is(Rank::Administrator) {
        return Err(Problem::denied("only an administrator can close another user's connection"));
    }
    let reason = headers.get("x-reason").map(|it| it.as_bytes()).or(call.query.get("reason").map(|it| it.as_bytes()));
    let reason = reason.filter(|reason| !reason.is_empty()).unwrap_or(b"Closed via management plugin");
    let names = connections.iter().map(|(_, report)| report.facts.name()).collect();
    call.api.operator.close_connections(names, Name::from(&reason[..reason.len().min(200)]).to_string()).await;
    done()
}

pub(super) async fn channels(call: Call) -> Reply {
    let connections = call.connections(true).await?;
    blocking(move || call.list(all_channels(&call, &connections))).await
}

pub(super) async fn channel(call: Call) -> Reply {
    let (connections, name) = (call.connections(true).await?, call.name("channel"));
    let found =
        all_channels(&call, &connections).find(|channel| channel.name() == name.to_text()).map(|it| it.describe());
    call.one(found.ok_or_else(|| Problem::missing(format!("no channel '{name}'")))?)
}

pub(super) async fn sessions(call: Call) -> Reply {
    call.list(call.connections(true).await?[0].1.sessions.iter().map(describe_session))
}

pub(super) async fn consumers(call: Call) -> Reply {
    call.list(consumers_in(&call, &call.hosts().await?, None).await?)
}

pub(super) async fn consumers_in(call: &Call, hosts: &[Host], queue: Option<&Name>) -> Reply<Vec<Value>> {
    let (connections, mut described) = (all_connections(call, true).await, Vec::new());
    for host in hosts {
        let mut consumers = Vec::new();
        for (node, report) in connections.iter().filter(|(_, report)| report.facts.virtual_host == host.name) {
            for channel in &report.channels {
                let wanted =
                    channel.consumers.iter().filter(|consumer| queue.is_none_or(|queue| consumer.queue == *queue));
                consumers.extend(wanted.map(|consumer| (node, &report.facts, channel, consumer)));
            }
        }
        if consumers.is_empty() {
            continue;
        }
        let subject = Subject::TheseQueues(consumers.iter().map(|(.., consumer)| consumer.queue.clone()).collect());
        let look = |host: &Host| call.api.operator.look_at(host.group, subject.clone());
        let Some((_, state)) = call.read_each(std::slice::from_ref(host), look).await.pop() else { continue };
        for (node, facts, channel, consumer) in consumers {
            let info = state.queue_info(&consumer.queue);
            let single = info.as_ref().and_then(|info| info.single_active);
            let is_chosen = single.map(|(at, id)| id == consumer.id && call.api.operator.name_of(at) == *node);
            let is_chosen = is_chosen.or(consumer.reader.as_ref().and_then(|reader| reader.is_active));
            let reader = consumer.reader.as_ref().zip(info.as_ref()).map_or(json!({}), |(reader, info)| {
                let tag = consumer.tag.to_text();
                let subscription = tag.strip_prefix("stream.subid-").and_then(|id| id.parse::<u8>().ok());
                json!({
                    "reader_name": (!reader.name.is_empty()).then(|| reader.name.to_text()),
                    "offset": reader.offset,
                    "offset_lag": offsets::lag(info, reader.offset),
                    "subscription_id": subscription.filter(|_| matches!(facts.protocol, Protocol::Stream { .. })),
                    "connection_details": connection_details(node, facts),
                })
            });
            let priority = (consumer.priority != 0).then(|| ("x-priority", json!(consumer.priority)));
            let arguments = [priority, consumer.selector.as_ref().map(|text| ("x-selector", json!(text)))];
            described.push(joined(reader, json!({
                "consumer_tag": consumer.tag.to_text(),
                "queue": { "name": consumer.queue.to_text(), "vhost": host.name.to_text() },
                "ack_required": !consumer.no_ack,
                "exclusive": consumer.exclusive,
                "prefetch_count": consumer.prefetch,
                "messages_unacknowledged": consumer.unacked,
                "unacknowledged_since": consumer.unacked_since,
                "arguments": Value::from_iter(arguments.into_iter().flatten()),
                "consumer_timeout": info.and_then(|info| info.consumer_timeout).unwrap_or(0),
                "active": is_chosen != Some(false),
                "activity_status": is_chosen.map_or("up", |is_active| if is_active { "single_active" } else { "waiting" }),
                "channel_details": joined(connection_details(node, facts), json!({
                    "name": channel_name(facts, channel), "number": channel.number, "connection_name": facts.name(),
                })),
            })));
        }
    }
    Ok(described)
}

pub(super) fn connection_details(node: &str, facts: &ConnectionFacts) -> Value {
    let remote = (!facts.is_in_process()).then_some(facts.remote);
    let client = facts.client_properties.get("connection_name").and_then(|name| name.as_string()).map(Name::from);
    json!({
        "name": facts.name(), "node": node, "user": user_of(facts), "client_name": client.map(|name| name.to_text()),
        "peer_host": remote.map(|it| it.ip()), "peer_port": remote.map(|it| it.port()),
    })
}

/// Nobody has logged in on a connection that a link opens inside the node. RabbitMQ has the same word for that.
fn user_of(facts: &ConnectionFacts) -> String {
    if facts.is_in_process() { "none".into() } else { facts.user.to_text() }
}

pub(super) async fn all_connections(call: &Call, with_channels: bool) -> Vec<Located> {
    let answers = call.api.operator.connections(&call.nodes, with_channels).await.into_iter();
    answers.flat_map(|(node, reports)| reports.into_iter().flatten().map(move |it| (node.clone(), it))).collect()
}

pub(super) fn describe_connection(call: &Call, (node, report): &Located) -> Value {
    let (facts, tls) = (&report.facts, report.facts.tls.as_ref());
    let properties = json::of_table(facts.client_properties.view());
    let web = if facts.is_websocket { "Web " } else { "" };
    let (protocol, container_id): (String, _) = match &facts.protocol {
        Protocol::Amqp091 if facts.is_in_process() => ("Direct 0-9-1".into(), None),
        Protocol::Amqp091 => ("AMQP 0-9-1".into(), None),
        Protocol::Amqp10 { container_id, .. } => (format!("{web}AMQP 1-0"), Some(container_id.to_text())),
        Protocol::Stream { .. } => ("stream".into(), None),
        Protocol::Mqtt(connect) => (format!("{web}MQTT {}", connect.version_name()), None),
        Protocol::Stomp { minor, .. } => (format!("{web}STOMP 1.{minor}"), None),
    };
    let place = (Scope::Connections(key(node)), client_key(report, None));
    let local = (!facts.is_in_process()).then_some(facts.local);
    let fields = json!({
        "rights_of": (facts.is_in_process() && !facts.user.is_empty()).then(|| facts.user.to_text()),
        "vhost": facts.virtual_host.to_text(),
        "state": if report.is_blocked { "blocked" } else { "running" },
        "type": if local.is_some() { "network" } else { "direct" },
        "protocol": protocol,
        "container_id": container_id,
        "client_id": facts.mqtt().map(|connect| connect.client.to_text()),
        "auth_mechanism": facts.mechanism.to_text(),
        "host": local.map(|it| it.ip()),
        "port": local.map(|it| it.port()),
        "ssl": tls.is_some(),
        "ssl_protocol": tls.map(|tls| &tls.protocol),
        "ssl_cipher": tls.map(|tls| &tls.cipher),
        "peer_cert_subject": tls.map(|tls| &tls.subject),
        "channels": report.channel_count,
        "channel_max": facts.channel_max,
        "frame_max": facts.frame_max,
        "timeout": facts.heartbeat_seconds,
        "connected_at": facts.opened_wall_millis,
        "user_provided_name": properties.get("connection_name"),
        "client_properties": properties,
    });
    joined(
        joined(connection_details(node, facts), fields),
        call.statistics(place, &statistics::of_connection(report)).describe(Kind::Data),
    )
}

fn describe_session(session: &SessionReport) -> Value {
    let links = |is_incoming: bool, address: &str| {
        Value::from_iter(session.links.iter().filter(|link| link.is_incoming == is_incoming).map(|link| {
            json!({
                "handle": link.handle,
                "link_name": link.name.to_text(),
                address: link.address.as_ref().map(Name::to_text),
                "delivery_count": link.delivery_count,
                "credit": link.credit,
            })
        }))
    };
    json!({
        "channel_number": session.channel,
        "remote_incoming_window": session.remote_incoming_window,
        "outgoing_unsettled_deliveries": session.unsettled,
        "incoming_links": links(true, "target_address"),
        "outgoing_links": links(false, "source_address"),
    })
}

fn all_channels(call: &Call, connections: &[Located]) -> impl Iterator<Item = impl Row> {
    // The channels of the other protocols exist only inside the broker.
    let connections = connections.iter().filter(|(_, report)| report.facts.protocol == Protocol::Amqp091);
    connections.flat_map(move |located @ (_, report)| {
        report
            .channels
            .iter()
            .map(move |it| Lazy(channel_name(&report.facts, it), move || describe_channel(call, located, it)))
    })
}

fn describe_channel(call: &Call, (node, report): &Located, channel: &ChannelReport) -> Value {
    let (facts, place) = (&report.facts, (Scope::Channels(key(node)), client_key(report, Some(channel.number))));
    json!({
        "name": channel_name(facts, channel),
        "number": channel.number,
        "node": node,
        "user": user_of(facts),
        "vhost": facts.virtual_host.to_text(),
        "state": "running",
        "confirm": channel.confirms,
        "transactional": channel.is_transactional,
        "prefetch_count": channel.prefetch,
        "global_prefetch_count": channel.shared_prefetch,
        "consumer_count": channel.consumers.len(),
        "messages_unacknowledged": channel.unacked,
        "unacknowledged_since": channel.unacked_since,
        // Some tools need this field, though it is not counted.
        "messages_unconfirmed": 0,
        "message_stats": call.statistics(place, &statistics::of_channel(&channel.traffic)).describe(Kind::Messages),
        "connection_details": connection_details(node, facts),
    })
}

pub(super) fn channel_name(facts: &ConnectionFacts, channel: &ChannelReport) -> String {
    format!("{} ({})", facts.name(), channel.number)
}
