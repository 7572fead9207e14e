//! Taking a backup of a running cluster, and restoring one into it.

use super::body::next_piece;
use super::call::{Call, blocking};
use super::definitions::Scope;
use super::problem::{committed, served};
use super::stalls::STALL_TIMEOUT;
use super::{Problem, Reply, definitions};
use crate::backup::{PREAMBLE, Part, Reader};
use crate::input::Object;
use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::IntoResponse;
use http_body_util::Channel;
use lockstep_actors::operator::{Export, Import};
use lockstep_protocol::machine::{Metadata, SALVAGE_QUEUE, Subject};
use lockstep_protocol::{GroupId, Name};
use serde_json::json;

const PARTS_IN_FLIGHT: usize = 4;

pub(super) async fn take(call: Call) -> Reply {
    // The barriers keep a node that is cut off from exporting an old state.
    let catch_up = async |group| committed(call.api.operator.barrier(group)).await;
    catch_up(GroupId::METADATA).await?;
    let mut exports = Vec::new();
    for host in call.hosts().await? {
        catch_up(host.group).await?;
        let export = served(call.api.operator.export(host.group)).await?;
        exports.push((host.name, export.ok_or_else(|| Problem::unavailable("a replica here is restarting"))?));
    }
    let ((mut sender, body), runtime) =
        (Channel::<Bytes, String>::new(PARTS_IN_FLIGHT), tokio::runtime::Handle::current());
    tokio::task::spawn_blocking(move || {
        let send =
            |bytes: Vec<u8>| runtime.block_on(sender.send_data(bytes.into())).map_err(|_| "the client left".into());
        if let Err(cause) = write(&call.metadata, exports, send) {
            tracing::warn!("a backup failed: {cause}");
            sender.abort(cause);
        }
    });
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], Body::new(body)).into_response())
}

fn write(
    metadata: &Metadata,
    exports: Vec<(Name, Export)>,
    mut send: impl FnMut(Vec<u8>) -> Result<(), String>,
) -> Result<(), String> {
    let states = || exports.iter().filter_map(|(name, export)| Some((name, export.state.host()?)));
    let (messages, json) =
        (states().map(|(_, state)| state.summary(false).messages).sum(), definitions::export(metadata, states(), true));
    send([&PREAMBLE[..], &Part::Definitions { messages, json: json.to_string().into() }.encode()].concat())?;
    for (name, export) in exports {
        send(Part::Host(name).encode())?;
        export.read(|records, count| send(Part::Messages { count, records }.encode()))?;
    }
    send(Part::End.encode())
}

pub(super) async fn restore(call: Call, body: Body) -> Reply {
    let mut upload = Upload { body, reader: Reader::default() };
    let Some(Part::Definitions { json, .. }) = upload.next().await? else {
        return Err(Problem::invalid("the backup does not begin with its definitions"));
    };
    let _turn = call.api.importing.lock().await;
    call.confirm_rank().await?;
    let file = blocking(move || Object::parse(&json)).await?;
    let plan = call.api.plan(file, Scope { is_restore: true, ..Scope::default() }).await?;
    let paused = plan.paused.clone();
    // A second restore would otherwise double every message.
    if let Some((host, queue)) = plan.occupied.first() {
        let count = plan.occupied.len();
        return Err(Problem::invalid(format!(
            "{count} of the backup's queues or delaying exchanges hold messages, such as '{queue}' in vhost '{host}'; purge or delete them first, and delete a stream that has ever had a message"
        )));
    }
    let mut not_honoured = call.api.apply(plan).await?;
    let advice = "the restore stopped part of the way, so purge its queues and delete its streams before the next try";
    let messages = put_messages(&call, upload).await.map_err(|problem| problem.at(advice))?;
    for (name, host) in &call.api.operator.metadata().await.virtual_hosts {
        let state = call.api.state(host.group, Subject::TheseQueues(vec![SALVAGE_QUEUE.into()])).await;
        if let Some(queue) = state.ok().and_then(|state| state.queue_info(SALVAGE_QUEUE.as_bytes())) {
            let messages = crate::text::messages(queue.messages());
            not_honoured
                .push(format!("{messages} whose queue was not there went to '{SALVAGE_QUEUE}' in vhost '{name}'"));
        }
    }
    call.one(json!({ "messages": messages, "paused": paused, "not_honoured": not_honoured }))
}

async fn put_messages(call: &Call, mut upload: Upload) -> Reply<u64> {
    let (metadata, mut import, mut total) = (call.api.operator.metadata().await, None::<Import>, 0u64);
    while let Some(part) = upload.next().await? {
        if let (Part::Messages { count, records }, Some(import)) = (&part, &mut import) {
            unless_stalled(import.put(records.clone())).await??;
            total = total.saturating_add(*count);
            continue;
        }
        if let Some(import) = import.take() {
            unless_stalled(import.finish()).await??;
        }
        match part {
            Part::Host(name) if let Some(group) = metadata.group_of(&name) => {
                import = Some(unless_stalled(call.api.operator.import(group)).await?);
            }
            Part::End => {}
            _ => return Err(Problem::invalid("the backup's parts are out of order")),
        }
    }
    Ok(total)
}

async fn unless_stalled<T>(step: impl Future<Output = T>) -> Reply<T> {
    let stalled = |_| Problem::unavailable("the cluster has no majority, or is short of disk or memory");
    tokio::time::timeout(STALL_TIMEOUT, step).await.map_err(stalled)
}

struct Upload {
    body: Body,
    reader: Reader,
}

impl Upload {
    async fn next(&mut self) -> Reply<Option<Part>> {
        loop {
            if let Some(part) = self.reader.next().map_err(Problem::invalid)? {
                return Ok(Some(part));
            }
            match next_piece(&mut self.body).await? {
                Some(piece) => self.reader.feed(&piece),
                None => return self.reader.finish().map(|()| None).map_err(Problem::invalid),
            }
        }
    }
}
