//! Changing a stream's stored offsets, and the routes of RabbitMQ's stream management.

use super::call::{Call, Host, done};
use super::{Problem, Reply, clients, queues};
use crate::input::{Integer, Object};
use lockstep_protocol::channel::Request;
use lockstep_protocol::peer::{ConnectionReport, Protocol};
use serde_json::{Value, json};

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
