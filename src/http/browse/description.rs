//! A browsed message in JSON: its content, its state, who holds it, and why it died.

use crate::http::call::Call;
use crate::http::json::joined;
use crate::http::{Problem, Reply, clients, messages};
use lockstep_actors::operator::death_of;
use lockstep_protocol::log::Serial;
use lockstep_protocol::machine::{Holding, MessageState};
use lockstep_protocol::message::Message;
use lockstep_protocol::peer::{ChannelReport, ConnectionFacts, Shown};
use lockstep_protocol::{ChannelId, Fault, Name};
use serde_json::{Value, json};
use std::collections::BTreeMap;

const STATES: [(&str, MessageState); 4] = [
    ("ready", MessageState::Ready),
    ("delayed", MessageState::Delayed),
    ("unacked", MessageState::Unacked),
    ("dead", MessageState::Undelivered),
];

/// Reads states that are separated by commas. None stands for all.
pub(super) fn states_named(text: Option<&str>) -> Reply<Vec<MessageState>> {
    let wanted = text.map_or(STATES.map(|(name, _)| name).into(), |text| Vec::from_iter(text.split(',')));
    match wanted.iter().all(|word| STATES.iter().any(|(name, _)| name == word)) {
        true => Ok(STATES.iter().filter(|(name, _)| wanted.contains(name)).map(|(_, state)| *state).collect()),
        false => Err(Problem::invalid("'state' has to be ready, delayed, unacked or dead")),
    }
}

pub(super) fn parse(stored: &[u8]) -> Reply<Message<'_>> {
    Ok(Message::parse(stored).map_err(Fault::from)?)
}

type Channels = BTreeMap<(String, ChannelId), (ConnectionFacts, ChannelReport)>;

pub(super) struct Describer {
    body_bytes_max: usize,
    /// The virtual host's channels, once a message has been found that one of them holds.
    channels: Option<Channels>,
}

impl Describer {
    pub fn new(body_bytes_max: usize) -> Self {
        Self { body_bytes_max, channels: None }
    }

    pub async fn describe(&mut self, call: &Call, all: &[Shown]) -> Reply<Vec<Value>> {
        if self.channels.is_none() && all.iter().any(|it| it.facts.holding.is_some()) {
            let (connections, mut channels) = (clients::all_connections(call, true).await, Channels::new());
            for (node, report) in
                connections.into_iter().filter(|(_, it)| call.matches("vhost", &it.facts.virtual_host))
            {
                channels
                    .extend(report.channels.into_iter().map(|it| ((node.clone(), it.id), (report.facts.clone(), it))));
            }
            self.channels = Some(channels);
        }
        all.iter().map(|shown| self.one(call, shown)).collect()
    }

    fn one(&self, call: &Call, Shown { facts, wait, held_since, place, stored }: &Shown) -> Reply<Value> {
        let own = call.name("name");
        let (queue, reason, seconds) = death_of(&own, facts, &parse(stored)?).unwrap_or_default();
        let text = |bytes: &[u8]| (!bytes.is_empty()).then(|| Name::from(bytes).to_text());
        let death = json!({
            "dead_lettered_from": text(queue), "death_reason": text(reason),
            "died_at": seconds.map(|seconds| seconds.saturating_mul(1000)),
        });
        let place = match place {
            Some((offset, time)) => json!({ "offset": offset, "appended_at": time }),
            None => json!({
                "id": Serial::from(facts.message).to_string(),
                "state": STATES.iter().find(|(_, state)| *state == facts.state).map(|(name, _)| name),
                "returns": facts.returns,
                "due_in": wait,
                "held_since": held_since,
                "holder": facts.holding.map(|holding| self.holder(call, holding)),
            }),
        };
        Ok(joined(joined(messages::describe(stored, true, self.body_bytes_max)?, death), place))
    }

    /// The channel of an embedded handle or of an API request is in no list, so only its node is known.
    fn holder(&self, call: &Call, Holding { channel, consumer, .. }: Holding) -> Value {
        let node = call.api.operator.name_of(channel.node);
        let Some((facts, report)) = self.channels.as_ref().and_then(|all| all.get(&(node.clone(), channel.id))) else {
            return json!({ "node": node });
        };
        let tag = report.consumers.iter().find(|it| Some(it.id) == consumer).map(|it| it.tag.to_text());
        joined(clients::connection_details(&node, facts), json!({ "channel": report.number, "consumer_tag": tag }))
    }
}
