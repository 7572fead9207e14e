//! Streams: their offsets and their readers' lags, stored offsets, and the routes of RabbitMQ's stream management.

use super::call::{Call, Host, done};
use super::{Problem, Reply, clients, queues};
use crate::input::{Integer, Object};
use lockstep_actors::operator::Answers;
use lockstep_protocol::channel::Request;
use lockstep_protocol::machine::{QueueInfo, Stream};
use lockstep_protocol::peer::{ConnectionReport, NodeReport, Protocol};
use lockstep_protocol::{GroupId, QueueId};
use serde_json::{Value, json};
use std::collections::BTreeMap;

/// The readers of each stream on the nodes that answer: their number, and the lowest of their offsets.
#[derive(Default)]
pub(super) struct Readers(BTreeMap<QueueId, (u64, u64)>);

impl Readers {
    pub fn of(nodes: &Answers<NodeReport>, group: GroupId) -> Self {
        let (mut all, reports) = (BTreeMap::new(), nodes.iter().filter_map(|(_, report)| report.as_ref()));
        for ((_, stream), (count, offset)) in reports.flat_map(|it| &it.readers).filter(|((of, _), _)| *of == group) {
            let (sum, lowest) = all.entry(*stream).or_insert((0, u64::MAX));
            (*sum, *lowest) = (*sum + count, *offset.min(lowest));
        }
        Self(all)
    }

    /// Counts a stream's readers as its consumers, since the machine does not know them.
    pub fn added_to(&self, info: QueueInfo) -> QueueInfo {
        QueueInfo { consumers: self.0.get(&info.id).map_or(info.consumers, |(count, _)| *count), ..info }
    }

    /// The lag of the reader that is furthest behind.
    pub fn lag(&self, info: &QueueInfo) -> u64 {
        self.0.get(&info.id).map_or(0, |(_, offset)| lag(info, *offset))
    }
}

/// How many offsets are left for a reader that goes on at this one.
pub(super) fn lag(info: &QueueInfo, offset: u64) -> u64 {
    info.stream.map_or(0, |stream| stream.end.saturating_sub(offset.max(stream.first)))
}

/// The fields that only a stream has.
pub(super) fn describe(info: &QueueInfo, readers: &Readers) -> Value {
    let Some(stream) = info.stream else { return json!({}) };
    let if_any = |value: u64| (stream.messages > 0).then_some(value);
    json!({
        "first_offset": if_any(stream.first),
        "last_offset": if_any(stream.end.saturating_sub(1)),
        "next_offset": stream.next,
        "last_appended_at": (stream.next > 0).then_some(stream.last_time),
        "stream_bytes": stream.bytes,
        "duplicates": stream.duplicates,
        "offset_lag": readers.lag(info),
    })
}

/// What the stream has stored under its readers' and producers' names.
pub(super) fn describe_names(info: &QueueInfo, stream: &Stream) -> Value {
    let offsets = stream.stored_offsets().map(|(name, offset)| {
        json!({ "name": name.to_text(), "offset": offset, "offset_lag": lag(info, offset.saturating_add(1)) })
    });
    let producers = stream.sequences().map(|(name, id)| json!({ "name": name.to_text(), "sequence": id }));
    json!({ "stored_offsets": Value::from_iter(offsets), "producers": Value::from_iter(producers) })
}

pub(super) async fn store_offset(call: Call, body: Object) -> Reply {
    let Integer(offset) = body.require("offset")?;
    change_offset(call, Some(offset.try_into().map_err(|_| Problem::invalid("'offset' cannot be negative"))?)).await
}

pub(super) async fn forget_offset(call: Call) -> Reply {
    change_offset(call, None).await
}

async fn change_offset(call: Call, offset: Option<u64>) -> Reply {
    let host = call.host().await?;
    let stream = queues::find(&call, &host).await?.stream;
    if let Some((stream, offset)) = stream.zip(offset)
        && offset >= stream.next
    {
        return Err(Problem::invalid(format!("offset {offset} is past the stream's end; its next is {}", stream.next)));
    }
    call.perform(host, Request::StoreOffset { stream: call.name("name"), name: call.name("reader"), offset }).await?;
    done()
}

fn is_stream_client(report: &ConnectionReport) -> bool {
    matches!(report.facts.protocol, Protocol::Stream { .. })
}

pub(super) async fn connections(call: Call) -> Reply {
    let connections = call.connections(false).await?;
    let mut rows =
        connections.iter().filter(|(_, it)| is_stream_client(it)).map(|it| clients::describe_connection(&call, it));
    match call.part("name") {
        None => call.list(rows),
        Some(_) => {
            call.one(rows.next().ok_or_else(|| Problem::missing("that is not a connection of the stream protocol"))?)
        }
    }
}

pub(super) async fn publishers(call: Call) -> Reply {
    let connections = call.connections(true).await?;
    call.list(connections.iter().flat_map(|(node, report)| {
        report.publishers.iter().filter(|it| call.matches("stream", &it.stream)).map(move |publisher| {
            json!({
                "publisher_id": publisher.id,
                "reference": publisher.name.to_text(),
                "published": publisher.published,
                "queue": { "name": publisher.stream.to_text(), "vhost": report.facts.virtual_host.to_text() },
                "connection_details": clients::connection_details(node, &report.facts),
            })
        })
    }))
}

pub(super) async fn consumers(call: Call) -> Reply {
    let hosts: Vec<Host> = call.hosts().await?;
    let is_wanted = |it: &Value| {
        it["subscription_id"].is_number()
            && call.part("name").is_none_or(|name| it["connection_details"]["name"] == name)
    };
    call.list(clients::consumers_in(&call, &hosts, None).await?.into_iter().filter(is_wanted))
}
