//! Asking every member a question, and answering theirs.

use crate::context::Context;
use crate::mailboxes::ToClient;
use bytes::Bytes;
use lockstep_protocol::archive::{Decode, Encode};
use lockstep_protocol::log::Counted;
use lockstep_protocol::peer::{ConnectionReport, Frame, Head, NodeReport, Question};
use lockstep_protocol::{Code, GroupId, NodeId};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout, timeout_at};

/// No asker waits for longer.
const ANSWER_TIME_MAX: Duration = Duration::from_secs(5);

/// Each member's answer, in the order of their names. One that has no link is not waited for.
pub(crate) async fn survey<T: Decode>(
    context: &Arc<Context>,
    question: Question,
    is_asked: impl Fn(NodeId) -> bool,
    patience: Duration,
) -> Vec<(String, Option<T>)> {
    let (deadline, asked) = (Instant::now() + patience, &context.peers.asked.0);
    asked.lock().retain(|_, asker| !asker.is_closed());
    let ask = |member| {
        let (id, (asker, answer)) = (u64::from_be_bytes(context.platform.random()), oneshot::channel());
        asked.lock().insert(id, asker);
        let is_sent = member != context.id
            && is_asked(member)
            && context.peers.send(member, Head::Ask { id, question: question.clone() });
        is_sent.then_some(answer)
    };
    let members = context.members().labelled();
    let pending: Vec<_> = members.iter().map(|(_, member)| ask(*member)).collect();
    let mut own = match is_asked(context.id) {
        true => timeout(ANSWER_TIME_MAX, answer(context, question)).await.ok().map(Bytes::from),
        false => None,
    };
    let mut answers = Vec::new();
    for ((name, member), answer) in members.into_iter().zip(pending) {
        let answer = match answer {
            Some(answer) => timeout_at(deadline, answer).await.ok().and_then(Result::ok),
            None => own.take_if(|_| member == context.id),
        };
        answers.push((name, answer));
    }
    answers.into_iter().map(|(name, answer)| (name, answer.and_then(|bytes| T::decode(&bytes).ok()))).collect()
}

pub(super) fn on_question(context: Arc<Context>, peer: NodeId, id: u64, question: Question) {
    tokio::spawn(async move {
        if let Ok(answer) = timeout(ANSWER_TIME_MAX, answer(&context, question)).await {
            context.peers.send(peer, Frame { head: Head::Told { id }, blobs: vec![answer.into()] });
        }
    });
}

pub(super) fn on_answer(context: &Context, id: u64, mut blobs: Vec<Bytes>) {
    if let Some((asker, answer)) = context.peers.asked.0.lock().remove(&id).zip(blobs.pop()) {
        let _ = asker.send(answer);
    }
}

async fn answer(context: &Arc<Context>, question: Question) -> Vec<u8> {
    match question {
        Question::Node => describe_node(context).encode(),
        Question::Connections { with_channels } => describe_connections(context, with_channels).await.encode(),
        Question::Close { connections, reason } => {
            let names = std::collections::BTreeSet::from_iter(connections);
            for listed in context.census.connections().into_iter().filter(|listed| names.contains(&listed.name)) {
                let _ = listed.inbox.send(ToClient::Close(Code::ConnectionForced.because(&reason)));
            }
            ().encode()
        }
        Question::Drain(is_drained) => {
            crate::membership::set_drained(context, is_drained).await;
            ().encode()
        }
        Question::Reports(plugin) => context.plugins.reports.of(&plugin).encode(),
        Question::Reach(index) => {
            if let Some(replica) = context.replica(GroupId::REGISTRY) {
                replica.reach(index).await;
            }
            ().encode()
        }
    }
}

fn describe_node(context: &Context) -> NodeReport {
    let tls = context.settings.tls.as_deref();
    NodeReport {
        certificate_expiry: tls
            .and_then(|tls| Some(tls.expiry()?.duration_since(std::time::UNIX_EPOCH).ok()?.as_secs())),
        certificate_alarm: tls.and_then(|tls| tls.alarm()),
        version: env!("CARGO_PKG_VERSION").into(),
        process_id: std::process::id(),
        uptime_millis: context.started.elapsed().as_millis() as u64,
        resources: *context.alarms.resources.lock(),
        alarms: context.alarms.of(context.id),
        is_drained: context.is_drained(),
        relayed: context.visits.relayed_count(),
        connections: context.census.count(Counted::Connections),
        connections_max: context.settings.connections_max as u64,
        channels: context.census.count(Counted::Channels),
        listeners: context.settings.listeners.clone(),
        replicas: context.replicas().iter().map(|replica| (replica.group, replica.status())).collect(),
    }
}

async fn describe_connections(context: &Context, with_channels: bool) -> Vec<ConnectionReport> {
    let ask = |listed: crate::context::Listed| {
        let (asker, answer) = oneshot::channel();
        let _ = listed.inbox.send(ToClient::Describe { with_channels, asker });
        answer
    };
    let (pending, mut reports): (Vec<_>, _) = (context.census.connections().into_iter().map(ask).collect(), Vec::new());
    for answer in pending {
        let Ok((mut report, channels)) = answer.await else { continue };
        for channel in channels {
            report.channels.extend(channel.await);
        }
        reports.push(report);
    }
    reports
}
