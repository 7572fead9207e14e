//! Asks other nodes questions over the peer connections, and answers theirs.
//!
//! A question or its answer may be lost, so whoever asks sets a time limit.

use super::reports::{describe_connections, describe_node};
use crate::shared::context::Context;
use crate::shared::mailboxes::ToClient;
use crate::shared::replica::FetchRequest;
use bytes::Bytes;
use lockstep_protocol::archive::{Decode, Encode};
use lockstep_protocol::peer::{Frame, Head, Question};
use lockstep_protocol::{Cause, GroupId, NodeId};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout, timeout_at};

/// The time allowed for making an answer. No asker waits for longer, unless it is fetching a snapshot.
const ANSWER_TIME_MAX: Duration = Duration::from_secs(5);

/// Sends a question, or returns `None` if it cannot. The answer is its own encoding, and then any blobs that it has.
pub(crate) fn ask(context: &Context, peer: NodeId, question: Question) -> Option<oneshot::Receiver<Vec<Bytes>>> {
    let (id, (asker, answer)) = (u64::from_be_bytes(context.platform.random()), oneshot::channel());
    let mut asked = context.peers.asked.lock();
    asked.retain(|_, asker| !asker.is_closed());
    asked.insert(id, asker);
    drop(asked);
    context.peers.send(peer, Head::Ask { id, question }).then_some(answer)
}

/// Returns each member's answer, in the order of their names. A member that is not connected is not waited for.
pub(crate) async fn survey<T: Decode>(
    context: &Arc<Context>,
    question: Question,
    is_asked: impl Fn(NodeId) -> bool,
    time_limit: Duration,
) -> Vec<(String, Option<T>)> {
    let (deadline, members) = (Instant::now() + time_limit, context.members().labelled());
    let ask_peer =
        |member| (member != context.id && is_asked(member)).then(|| ask(context, member, question.clone()))?;
    let pending = Vec::from_iter(members.iter().map(|(_, member)| ask_peer(*member)));
    let mut own = if is_asked(context.id) { answer(context, question).await } else { None };
    let mut answers = Vec::new();
    for ((name, member), answer) in members.into_iter().zip(pending) {
        let blobs = match answer {
            Some(answer) => timeout_at(deadline, answer).await.ok().and_then(Result::ok),
            None => own.take_if(|_| member == context.id),
        };
        answers.push((name, blobs));
    }
    answers.into_iter().map(|(name, blobs)| (name, blobs.and_then(|it| T::decode(it.first()?).ok()))).collect()
}

pub(super) fn on_question(context: Arc<Context>, peer: NodeId, id: u64, question: Question) {
    tokio::spawn(async move {
        if let Some(blobs) = answer(&context, question).await {
            context.peers.send(peer, Frame { head: Head::Told { id }, blobs });
        }
    });
}

pub(super) fn on_answer(context: &Context, id: u64, blobs: Vec<Bytes>) {
    if let Some(asker) = context.peers.asked.lock().remove(&id) {
        let _ = asker.send(blobs);
    }
}

async fn answer(context: &Arc<Context>, question: Question) -> Option<Vec<Bytes>> {
    let Question::Fetch { group, request: fetch } = question else {
        return Some(vec![timeout(ANSWER_TIME_MAX, answer_for_node(context, question)).await.ok()?.into()]);
    };
    let (asker, answer) = oneshot::channel();
    context.replica(group)?.actors().snapshot_sender.send(FetchRequest { fetch, asker });
    let (fetched, blobs) = answer.await.ok()?;
    Some([fetched.encode().into()].into_iter().chain(blobs).collect())
}

async fn answer_for_node(context: &Arc<Context>, question: Question) -> Vec<u8> {
    match question {
        Question::Fetch { .. } => unreachable!("a replica answers that"),
        Question::Node => describe_node(context).encode(),
        Question::Connections { with_channels } => describe_connections(context, with_channels).await.encode(),
        Question::Close { connections, reason } => {
            let names = std::collections::BTreeSet::from_iter(connections);
            for listed in context.client_table.connections().into_iter().filter(|listed| names.contains(&listed.name)) {
                let _ = listed.inbox.send(ToClient::Close(Cause::ConnectionForced.because(&reason)));
            }
            ().encode()
        }
        Question::Drain(is_drained) => {
            crate::cluster::membership::set_drained(context, is_drained).await;
            ().encode()
        }
        Question::Exchanges => {
            let mut all = Vec::new();
            for replica in context.replicas() {
                all.extend(replica.routed.lock().iter().map(|(name, routed)| (replica.group, name.clone(), *routed)));
            }
            all.encode()
        }
        Question::Reports(plugin) => context.plugins.reports.of(&plugin).encode(),
        Question::Reach(index) => {
            if let Some(replica) = context.replica(GroupId::METADATA) {
                replica.reach(index).await;
            }
            ().encode()
        }
    }
}
