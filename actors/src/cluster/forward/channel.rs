//! A channel for a client that has no socket, whose actor is on this node or on one that has a replica.

use super::{ForwardTarget, PeerSocket, receive, send, target, unless_lost};
use crate::channel::{ChannelHandle, Client, Login, Requests};
use crate::runtime::{Budget, Guard, Permit, Socket};
use crate::shared::context::{Context, Relayed};
use crate::shared::mailboxes::{Ending, Inbox, ToClient};
use crate::shared::replica::Replica;
use lockstep_protocol::channel::{Label, Request};
use lockstep_protocol::peer::{ChannelInput, ChannelOutput, Operation};
use lockstep_protocol::{Cause, Fault, GroupId, List};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::io::Result;
use std::sync::Arc;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

/// The limit on what waits to be written to the other node, and on what has been read from it.
const BUFFER_BYTES: usize = 1 << 20;

type Outgoing = (ChannelInput, Option<[Permit; 2]>);

/// A channel here or on another node. Dropping it closes the channel, after all that has been sent to it.
pub(crate) struct ChannelRef {
    pub requests: Budget,
    pub publishes: Budget,
    end: End,
}

enum End {
    Here(ChannelHandle, Arc<Client>),
    There(SendOnDrop),
}

struct SendOnDrop(UnboundedSender<Outgoing>, ChannelInput);

impl Drop for SendOnDrop {
    fn drop(&mut self) {
        let _ = self.0.send((self.1.clone(), None));
    }
}

pub(crate) type Opened = std::result::Result<(ChannelRef, UnboundedReceiver<ToClient>), Fault>;

impl ChannelRef {
    pub async fn open(context: &Arc<Context>, group: GroupId, login: Login) -> Opened {
        let operation = || {
            let Login { user, virtual_host, authority, role, .. } = login.clone();
            Operation::Channel { user, virtual_host, authority, role }
        };
        match target(context, group, operation).await {
            ForwardTarget::Here(replica) => Self::here(context.clone(), replica, login),
            ForwardTarget::There(peer_socket) => {
                let ((sender, outgoing), (inbox, receiver)) = (unbounded_channel(), unbounded_channel());
                let relayed = Relayed::new(context, peer_socket.peer, None);
                tokio::spawn(pump(relayed, *peer_socket, (sender.clone(), outgoing), inbox));
                let [requests, publishes] = [BUFFER_BYTES; 2].map(Budget::new);
                Ok((Self { requests, publishes, end: End::There(SendOnDrop(sender, ChannelInput::Close)) }, receiver))
            }
        }
    }

    pub fn here(context: Arc<Context>, replica: Arc<Replica>, login: Login) -> Opened {
        let publishes = replica.publish_budget.clone();
        let (client, inbox) = Client::attach(context, replica, login);
        client.renew_rights().map_err(|cause| Cause::AccessRefused.because(cause))?;
        let (requests, channel) = (client.requests.clone(), client.open_channel(1));
        Ok((Self { requests, publishes, end: End::Here(channel, client) }, inbox))
    }

    pub fn send(&self, requests: Requests) {
        match &self.end {
            End::Here(channel, client) => channel.send(client, requests),
            End::There(SendOnDrop(sender, _)) => {
                let permits = [self.requests.take(requests.request_bytes), self.publishes.take(requests.publish_bytes)];
                let list = List(requests.list.into_iter().map(|(request, _)| request).collect());
                let _ = sender.send((ChannelInput::Batch(list), Some(permits)));
            }
        }
    }

    /// Resolves with the reason why this node's replica ended the channel. Another node says that through the inbox.
    pub fn dismissed(&self) -> impl Future<Output = String> + use<> {
        let replica = if let End::Here(_, client) = &self.end { Some(client.replica.clone()) } else { None };
        async move {
            match replica {
                Some(replica) => replica.dismissed().await,
                None => std::future::pending().await,
            }
        }
    }
}

async fn pump(
    relayed: Relayed,
    PeerSocket { peer, version, socket: Socket { mut reader, mut writer, .. } }: PeerSocket,
    (sender, mut outgoing): (UnboundedSender<Outgoing>, UnboundedReceiver<Outgoing>),
    inbox: Inbox,
) {
    let (context, budget) = (&relayed.0, Budget::new(BUFFER_BYTES));
    let write = async {
        while let Some((requests, _permits)) = outgoing.recv().await {
            send(&mut writer, version, &requests).await?;
        }
        unreachable!("the receipts' sender outlives this")
    };
    let read = async {
        loop {
            let (List(outputs), mut events) = (receive(&mut reader).await?, Vec::new());
            for output in outputs {
                let credit = |receipt| Box::new(SendOnDrop(sender.clone(), ChannelInput::Taken(receipt))) as Guard;
                match output {
                    ChannelOutput::Event { event, receipt } => events.push((event, receipt.map(credit))),
                    ChannelOutput::Ended(None) => return Ok(Ending::Closed),
                    ChannelOutput::Ended(Some(fault)) => return Ok(Ending::Failed(fault, Label::default())),
                }
            }
            let _ = inbox.send(ToClient::Events { channel: 1, events, permit: budget.take(BUFFER_BYTES / 2) });
            budget.wait_for_room().await;
        }
    };
    let stop = async {
        context.directory.wait(|directory| directory.is_stopping.then_some(())).await;
        let _ = inbox.send(ToClient::Close(Cause::ConnectionForced.because("the broker has been shut down")));
        tokio::time::sleep(crate::shared::context::CLOSE_GRACE).await;
        Ok(Ending::Lost)
    };
    let work = async {
        tokio::select! {
            biased;
            result = read => result,
            result = write => result,
            result = stop => result,
        }
    };
    let lost =
        || Cause::ConnectionForced.because(format!("node {}, which had the channel, is lost", context.name_of(peer)));
    let ending = unless_lost(context, peer, work).await.unwrap_or_else(|_| Ending::Failed(lost(), Label::default()));
    let _ = inbox.send(ToClient::Ended { channel: 1, ending });
}

/// Serves a channel for a client on another node. It is the other end of [`pump`].
pub(crate) async fn serve_channel(
    context: Arc<Context>,
    peer_socket: PeerSocket,
    replica: Arc<Replica>,
    login: Login,
) -> Result<()> {
    let PeerSocket { version, socket: Socket { mut reader, mut writer, .. }, .. } = peer_socket;
    let (channel, mut inbox) = match ChannelRef::here(context, replica, login) {
        Ok(opened) => opened,
        Err(fault) => return send(&mut writer, version, &List(vec![ChannelOutput::Ended(Some(fault))])).await,
    };
    let (credits, dismissed) = (Mutex::<BTreeMap<u64, Guard>>::default(), channel.dismissed());
    let take = async {
        let mut channel = Some(channel);
        loop {
            let requests = receive(&mut reader).await;
            if requests.is_err() {
                tokio::time::sleep(crate::channel::RELAY_LOSS_WAIT).await;
            }
            match (requests?, &channel) {
                (ChannelInput::Taken(receipt), _) => drop(credits.lock().remove(&receipt)),
                (ChannelInput::Batch(List(requests)), Some(channel)) => {
                    let is_publish = |it: &Request| match it {
                        Request::Publish { records, .. } | Request::Transaction { records, .. } => !records.is_empty(),
                        _ => false,
                    };
                    if requests.iter().any(is_publish) {
                        channel.publishes.wait_for_room().await;
                    }
                    channel.requests.wait_for_room().await;
                    channel.send(requests.into_iter().collect());
                }
                _ => channel = None,
            }
        }
    };
    let give = async {
        let (mut dismissed, mut last_receipt) = (std::pin::pin!(dismissed), 0);
        let fault = loop {
            let message = tokio::select! {
                biased;
                reason = &mut dismissed => break Some(Cause::ConnectionForced.because(reason)),
                message = inbox.recv() => message,
            };
            match message {
                Some(ToClient::Events { events, permit: _permit, .. }) => {
                    let mut keep = |credit| {
                        last_receipt += 1;
                        credits.lock().insert(last_receipt, credit);
                        last_receipt
                    };
                    let output = |(event, credit): (_, Option<_>)| ChannelOutput::Event {
                        event,
                        receipt: credit.map(&mut keep),
                    };
                    let outputs = List(events.into_iter().map(output).collect());
                    send(&mut writer, version, &outputs).await?;
                }
                Some(ToClient::Ended { ending: Ending::Failed(fault, _), .. } | ToClient::Close(fault)) => {
                    break Some(fault);
                }
                Some(ToClient::Ended { ending: Ending::Lost, .. }) => {
                    break Some(Cause::ConnectionForced.because("its actor crashed"));
                }
                Some(_) => {}
                None => break None,
            }
        };
        send(&mut writer, version, &List(vec![ChannelOutput::Ended(fault)])).await
    };
    tokio::select! {
        biased;
        result = give => result,
        result = take => result,
    }
}
