//! A client with one channel and no frames, whose channel actor is on this node or on another.

use super::{Venue, Wire, receive, send, unless_lost, venue};
use crate::Socket;
use crate::channel::{ChannelHandle, Client, Login};
use crate::context::{Context, Relayed};
use crate::mailboxes::{Ending, Inbox, Input, Output, ToClient};
use crate::replica::Replica;
use crate::runtime::{Budget, Guard, Permit};
use lockstep_protocol::amqp091::{Method, MethodId};
use lockstep_protocol::peer::{Business, Request, Requests, Response};
use lockstep_protocol::{Code, Fault, GroupId, List};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::io::{Error, Result};
use std::sync::Arc;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

/// For each of what waits to be written to the other node, and what has been read from it.
const BUFFER_BYTES: usize = 1 << 20;

type Outgoing = (Requests, Option<[Permit; 2]>);

/// Dropping it closes the channel, behind all that has been sent to it.
pub(crate) struct Line {
    pub requests: Budget,
    pub publishes: Budget,
    end: End,
}

enum End {
    Here(ChannelHandle, Arc<Client>),
    There(Parting),
}

/// Sends a last word when it is dropped.
struct Parting(UnboundedSender<Outgoing>, Requests);

impl Drop for Parting {
    fn drop(&mut self) {
        let _ = self.0.send((self.1.clone(), None));
    }
}

pub(crate) type Opened = std::result::Result<(Line, UnboundedReceiver<ToClient>), Fault>;

impl Line {
    pub async fn open(context: &Arc<Context>, group: GroupId, login: Login) -> Opened {
        let business = || {
            let Login { user, virtual_host, is_listed, role, .. } = login.clone();
            Business::Channel { user, virtual_host, is_listed, role }
        };
        match venue(context, group, business).await {
            Venue::Here(replica) => Self::here(context.clone(), replica, login),
            Venue::There(wire) => {
                let ((sender, outgoing), (inbox, receiver)) = (unbounded_channel(), unbounded_channel());
                let relayed = Relayed::new(context, wire.peer, None);
                tokio::spawn(pump(relayed, *wire, (sender.clone(), outgoing), inbox));
                let [requests, publishes] = [BUFFER_BYTES; 2].map(Budget::new);
                Ok((Self { requests, publishes, end: End::There(Parting(sender, Requests::Close)) }, receiver))
            }
        }
    }

    pub fn here(context: Arc<Context>, replica: Arc<Replica>, login: Login) -> Opened {
        let publishes = replica.publish_budget.clone();
        let (client, inbox) = Client::attach(context, replica, login);
        client.renew_rights().map_err(|cause| Code::AccessRefused.because(cause))?;
        Ok((
            Self { requests: client.requests.clone(), publishes, end: End::Here(client.open_channel(1), client) },
            inbox,
        ))
    }

    pub fn send(&self, inputs: Vec<Input>, request_bytes: usize, publish_bytes: usize) {
        let permits = [self.requests.take(request_bytes), self.publishes.take(publish_bytes)];
        match &self.end {
            End::Here(channel, _) => channel.send(inputs, permits),
            End::There(Parting(sender, _)) => {
                let _ = sender
                    .send((Requests::Batch(List(inputs.into_iter().filter_map(request).collect())), Some(permits)));
            }
        }
    }

    /// Resolves with the reason why this node's replica dismissed it. Another node says that through the inbox.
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
    Wire { peer, version, socket: Socket { mut reader, mut writer, .. } }: Wire,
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
            let (List(responses), mut outputs) = (receive(&mut reader).await?, Vec::new());
            for response in responses {
                if let Response::Ended(fault) = response {
                    return Ok(fault.map_or(Ending::Closed, |fault| Ending::Failed(fault, MethodId::default())));
                }
                outputs.push(output(response, &sender).map_err(Error::other)?);
            }
            let _ = inbox.send(ToClient::Outputs { channel: 1, outputs, permit: budget.take(BUFFER_BYTES / 2) });
            budget.wait_for_room().await;
        }
    };
    let stop = async {
        context.directory.wait(|directory| directory.is_stopping.then_some(())).await;
        let _ = inbox.send(ToClient::Close(Code::ConnectionForced.because("the broker has been shut down")));
        tokio::time::sleep(crate::context::FAREWELL_TIME).await;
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
        || Code::ConnectionForced.because(format!("node {}, which had the channel, is lost", context.name_of(peer)));
    let ending = unless_lost(context, peer, work).await.unwrap_or_else(|_| Ending::Failed(lost(), MethodId::default()));
    let _ = inbox.send(ToClient::Ended { channel: 1, ending });
}

/// The other end of [`pump`].
pub(crate) async fn serve_line(context: Arc<Context>, wire: Wire, replica: Arc<Replica>, login: Login) -> Result<()> {
    let Wire { version, socket: Socket { mut reader, mut writer, .. }, .. } = wire;
    let (line, mut inbox) = match Line::here(context, replica, login) {
        Ok(opened) => opened,
        Err(fault) => return send(&mut writer, version, &List(vec![Response::Ended(Some(fault))])).await,
    };
    let (credits, dismissed) = (Mutex::<BTreeMap<u64, Guard>>::default(), line.dismissed());
    let take = async {
        let mut line = Some(line);
        loop {
            let requests = receive(&mut reader).await;
            if requests.is_err() {
                tokio::time::sleep(crate::channel::RELAY_DOUBT).await;
            }
            match (requests?, &line) {
                (Requests::Taken(receipt), _) => drop(credits.lock().remove(&receipt)),
                (Requests::Batch(List(requests)), Some(line)) => {
                    let (count, bytes) = (requests.len(), requests.iter().map(published_bytes).sum());
                    if bytes > 0 {
                        line.publishes.wait_for_room().await;
                    }
                    line.requests.wait_for_room().await;
                    let inputs = requests.into_iter().map(input).collect::<std::result::Result<_, _>>();
                    line.send(inputs.map_err(Error::other)?, count * size_of::<Input>(), bytes);
                }
                _ => line = None,
            }
        }
    };
    let give = async {
        let (mut dismissed, mut last_receipt) = (std::pin::pin!(dismissed), 0);
        let fault = loop {
            let message = tokio::select! {
                biased;
                reason = &mut dismissed => break Some(Code::ConnectionForced.because(reason)),
                message = inbox.recv() => message,
            };
            match message {
                Some(ToClient::Outputs { outputs, permit: _permit, .. }) => {
                    let mut keep = |credit| {
                        last_receipt += 1;
                        credits.lock().insert(last_receipt, credit);
                        last_receipt
                    };
                    let responses = Vec::from_iter(outputs.into_iter().filter_map(|it| response(it, &mut keep)));
                    send(&mut writer, version, &List(responses)).await?;
                }
                Some(ToClient::Ended { ending: Ending::Failed(fault, _), .. } | ToClient::Close(fault)) => {
                    break Some(fault);
                }
                Some(ToClient::Ended { ending: Ending::Lost, .. }) => {
                    break Some(Code::ConnectionForced.because("its actor crashed"));
                }
                Some(ToClient::Ended { .. } | ToClient::Review | ToClient::Describe { .. }) => {}
                None => break None,
            }
        };
        send(&mut writer, version, &List(vec![Response::Ended(fault)])).await
    };
    tokio::select! {
        biased;
        result = give => result,
        result = take => result,
    }
}

fn published_bytes(request: &Request) -> usize {
    match request {
        Request::Publishes(records) | Request::PublishesWithReplies(records) | Request::Transaction { records, .. } => {
            records.len()
        }
        _ => 0,
    }
}

fn bytes_of(method: &Method) -> Vec<u8> {
    let mut bytes = Vec::new();
    method.write(&mut bytes);
    bytes
}

/// Only a connection has anything to refuse, or speaks AMQP 1.0.
fn request(input: Input) -> Option<Request> {
    Some(match input {
        Input::Publishes(records) => Request::Publishes(records),
        Input::PublishesWithReplies(records) => Request::PublishesWithReplies(records),
        Input::Method(method) => Request::Method(bytes_of(&method)),
        Input::Acks(tags) => Request::Acks(tags),
        Input::Transaction { records, settled } => Request::Transaction { records, settled },
        Input::Barrier => Request::Barrier,
        Input::Claim(name) => Request::Claim(name),
        Input::Refuse(..) | Input::Settle(..) | Input::Allow { .. } => return None,
    })
}

fn input(request: Request) -> std::result::Result<Input, Fault> {
    Ok(match request {
        Request::Publishes(records) => Input::Publishes(records),
        Request::PublishesWithReplies(records) => Input::PublishesWithReplies(records),
        Request::Method(bytes) => Input::Method(Method::parse(&bytes)?),
        Request::Acks(tags) => Input::Acks(tags),
        Request::Transaction { records, settled } => Input::Transaction { records, settled },
        Request::Barrier => Input::Barrier,
        Request::Claim(name) => Input::Claim(name),
    })
}

/// Only a connection reads a link's feed.
fn response(output: Output, keep: impl FnOnce(Guard) -> u64) -> Option<Response> {
    Some(match output {
        Output::Method(method) => Response::Method(bytes_of(&method)),
        Output::Content(method, stored) => Response::Content { method: bytes_of(&method), stored: stored.into() },
        Output::Deliveries { consumer, first_tag, messages, credit } => {
            let messages = messages.into_iter().map(|(stored, is_redelivered)| (stored.into(), is_redelivered));
            Response::Deliveries { consumer, first_tag, messages: messages.collect(), receipt: credit.map(keep) }
        }
        Output::Lease(epoch) => Response::Lease(epoch),
        Output::Declined { fault, publishing } => Response::Declined { fault, publishing },
        Output::Events(_) => return None,
    })
}

fn output(response: Response, receipts: &UnboundedSender<Outgoing>) -> std::result::Result<Output, Fault> {
    Ok(match response {
        Response::Method(bytes) => Output::Method(Method::parse(&bytes)?),
        Response::Content { method, stored } => Output::Content(Method::parse(&method)?, stored.into()),
        Response::Deliveries { consumer, first_tag, messages, receipt } => {
            let messages = messages.into_iter().map(|(stored, is_redelivered)| (stored.into(), is_redelivered));
            let credit = receipt.map(|it| Box::new(Parting(receipts.clone(), Requests::Taken(it))) as Guard);
            Output::Deliveries { consumer, first_tag, messages: messages.collect(), credit }
        }
        Response::Lease(epoch) => Output::Lease(epoch),
        Response::Declined { fault, publishing } => Output::Declined { fault, publishing },
        Response::Ended(_) => unreachable!("it ends the reading"),
    })
}
