//! Taking a backup of a running cluster.

use super::call::Call;
use super::problem::{committed, served};
use super::{Problem, Reply, definitions};
use crate::backup::{PREAMBLE, Part};
use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::IntoResponse;
use http_body_util::Channel;
use lockstep_actors::operator::Export;
use lockstep_protocol::machine::Metadata;
use lockstep_protocol::{GroupId, Name};

const PARTS_IN_FLIGHT: usize = 4;

pub(super) async fn take(mut call: Call) -> Reply {
    // The barriers keep a node that is cut off from exporting an old state.
    let catch_up = async |group| committed(call.api.operator.barrier(group)).await;
    let no_majority = |_| Problem::unavailable("this node cannot reach a majority of the members");
    catch_up(GroupId::METADATA).await.map_err(no_majority)?;
    call.metadata = call.api.operator.metadata().await;
    let mut exports = Vec::new();
    for host in call.hosts().await? {
        catch_up(host.group).await.map_err(|_| {
            Problem::unavailable(format!("vhost '{}' has no majority, and a backup has to be complete", host.name))
        })?;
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
