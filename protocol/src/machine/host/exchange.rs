//! One exchange, and which of its bindings a message matches.

use super::topic::Topics;
use crate::amqp091::{Table, TableRef};
use crate::log::{ExchangeDefinition, Message};
use crate::{Code, Fault, Name, QueueId};
use rkyv::{Archive, Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
enum Kind {
    Direct,
    Fanout,
    Topic(Topics),
    Headers,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub(super) struct Exchange {
    pub definition: ExchangeDefinition,
    kind: Kind,
    /// For each key, the queues bound with it and the bindings' arguments.
    bindings: BTreeMap<Name, BTreeSet<(QueueId, Table)>>,
}

impl Exchange {
    pub fn new(definition: ExchangeDefinition) -> Result<Self, Fault> {
        let kind = match &*definition.kind {
            b"direct" => Kind::Direct,
            b"fanout" => Kind::Fanout,
            b"topic" => Kind::Topic(Topics::default()),
            b"headers" => Kind::Headers,
            _ => return Err(Code::PreconditionFailed.because(format!("unknown exchange type '{}'", definition.kind))),
        };
        Ok(Self { definition, kind, bindings: BTreeMap::new() })
    }

    pub fn is_unused(&self) -> bool {
        self.bindings.is_empty()
    }

    pub fn bindings(&self) -> impl Iterator<Item = (&Name, QueueId, &Table)> {
        self.bindings.iter().flat_map(|(key, bound)| bound.iter().map(move |(queue, table)| (key, *queue, table)))
    }

    pub fn bind(&mut self, key: Name, queue: QueueId, arguments: Table) -> Result<(), Fault> {
        match &mut self.kind {
            Kind::Topic(topics) => topics.insert(&key),
            Kind::Headers => _ = HeadersMode::of(arguments.view())?,
            Kind::Direct | Kind::Fanout => {}
        }
        self.bindings.entry(key).or_default().insert((queue, arguments));
        Ok(())
    }

    /// Whether there was such a binding.
    pub fn unbind(&mut self, key: &Name, queue: QueueId, arguments: Table) -> bool {
        let Some(bound) = self.bindings.get_mut(key) else { return false };
        let existed = bound.remove(&(queue, arguments));
        if bound.is_empty() {
            self.bindings.remove(key);
            if let Kind::Topic(topics) = &mut self.kind {
                topics.remove(key);
            }
        }
        existed
    }

    pub fn reads_headers(&self) -> bool {
        matches!(self.kind, Kind::Headers)
    }

    /// Appends the matching queues, perhaps more than once.
    pub fn route(&self, message: &Message, queues: &mut Vec<QueueId>) {
        let bound_with = |key: &[u8]| self.bindings.get(key).into_iter().flatten().map(|(queue, _)| *queue);
        match &self.kind {
            Kind::Direct => queues.extend(bound_with(message.routing_key)),
            Kind::Fanout => queues.extend(self.bindings().map(|(_, queue, _)| queue)),
            Kind::Topic(topics) => queues.extend(topics.matches(message.routing_key).flat_map(|key| bound_with(key))),
            Kind::Headers => {
                let headers = message.parsed_properties().headers();
                let matching = self.bindings().filter(|(.., wanted)| headers_match(wanted.view(), headers));
                queues.extend(matching.map(|(_, queue, _)| queue));
            }
        }
    }
}

/// A headers binding's `x-match`.
struct HeadersMode {
    any: bool,
    with_x: bool,
}

impl HeadersMode {
    fn of(arguments: TableRef) -> Result<Self, Fault> {
        let Some(value) = arguments.get("x-match") else { return Ok(Self { any: false, with_x: false }) };
        match value.as_string() {
            Some(mode @ (b"all" | b"any" | b"all-with-x" | b"any-with-x")) => {
                Ok(Self { any: mode.starts_with(b"any"), with_x: mode.ends_with(b"x") })
            }
            _ => Err(Code::PreconditionFailed
                .because(format!("invalid x-match {value}; expected all, any, all-with-x or any-with-x"))),
        }
    }
}

fn headers_match(wanted: TableRef, headers: TableRef) -> bool {
    let Ok(mode) = HeadersMode::of(wanted) else { return false };
    let mut results = wanted
        .iter()
        .filter(|(name, _)| *name != b"x-match" && (mode.with_x || !name.starts_with(b"x-")))
        .map(|(name, value)| headers.get(name).is_some_and(|found| value.is_void() || value.equivalent(found)));
    if mode.any { results.any(|matched| matched) } else { results.all(|matched| matched) }
}
