//! Links on which the client sends. A message goes straight into the record that the log will hold.

use super::addresses::{declare_if_bare, no_pseudo_queue};
use super::requests::{Awaited, Unconfirmed};
use super::transactions::Instruction;
use super::{LinkId, LinkState, Shared, container_id, management};
use crate::auth::Rights;
use crate::channel::check_publishes;
use crate::connection::adapter::Io;
use crate::runtime::Permit;
use lockstep_protocol::message::{Properties, Property, REPLY_QUEUE, check_scheduling, is_reply_address};
use lockstep_protocol::wire::amqp10::{Address, Arrival, Condition, Failure, Flow, Transfer, Verdict};

/// The credit that a sender is given. It is renewed when half has been used.
pub(super) const CREDIT: u32 = 8192;

/// How many queues a connection remembers that it has declared.
const DECLARED_MAX: usize = 1024;

/// The result of a transfer, with the order that it completes if it goes to a coordinator.
pub(super) type Taken = Result<Option<Instruction>, Failure>;

pub(super) struct Inbound {
    pub sink: Sink,
    pub delivery_count: u32,
    /// The credit that the client may believe it has, which can be more than it was last told.
    pub credit: u32,
    is_paused: bool,
    owes_echo: bool,
    partial: Option<Box<Partial>>,
}

pub(super) enum Sink {
    Fixed(Address),
    /// Each message says where it goes.
    Anonymous,
    Coordinator,
    Management,
}

#[derive(Clone, Copy)]
struct Head {
    id: u32,
    is_settled: bool,
    transaction: Option<u64>,
}

/// A delivery of many frames.
struct Partial {
    head: Head,
    payload: Vec<u8>,
    permit: Option<Permit>,
}

impl Inbound {
    pub fn new(delivery_count: u32) -> Self {
        Self { sink: Sink::Anonymous, delivery_count, credit: 0, is_paused: false, owes_echo: false, partial: None }
    }

    pub fn take_flow(&mut self, flow: &Flow) {
        if let Some(count) = flow.delivery_count {
            self.credit = self.credit.saturating_sub(count.wrapping_sub(self.delivery_count));
            self.delivery_count = count;
        }
        self.owes_echo |= flow.echo;
    }

    /// Other links keep their credit in an alarm, since commits and purges are what ends it.
    pub fn is_for_publishes(&self) -> bool {
        !matches!(self.sink, Sink::Coordinator | Sink::Management)
    }

    /// Renews the credit if that is due. Returns what the client has to be told, if anything.
    pub fn renew_credit(&mut self, handle: u32, is_blocked: bool) -> Option<LinkState> {
        let is_paused = is_blocked && self.is_for_publishes();
        let has_changed = std::mem::replace(&mut self.is_paused, is_paused) != is_paused;
        let is_due = std::mem::take(&mut self.owes_echo) || has_changed || !is_paused && self.credit <= CREDIT / 2;
        if is_due && !is_paused {
            self.credit = CREDIT;
        }
        let credit = if is_paused { 0 } else { CREDIT };
        is_due.then_some(LinkState { handle, count: self.delivery_count, credit, ..LinkState::default() })
    }

    pub fn release(&mut self, id: LinkId, shared: &mut Shared) {
        self.partial = None;
        if let Sink::Coordinator = self.sink {
            shared.transactions.abandon(id);
        }
    }

    #[inline]
    fn begin_delivery(&mut self, transfer: &Transfer) -> Result<Head, Failure> {
        let exceeded = || Condition::TRANSFER_LIMIT_EXCEEDED.because("a transfer is beyond the link's credit");
        self.credit = self.credit.checked_sub(1).ok_or_else(exceeded)?;
        self.delivery_count = self.delivery_count.wrapping_add(1);
        if transfer.format != 0 {
            return Err(Condition::NOT_IMPLEMENTED
                .because(format!("the message-format {} is not implemented", transfer.format)));
        }
        let missing = || Condition::INVALID_FIELD.because("a delivery's first transfer has no delivery-id");
        Ok(Head { id: transfer.delivery_id.ok_or_else(missing)?, is_settled: false, transaction: None })
    }

    /// Takes one frame of a delivery. A failure ends the link.
    #[inline]
    pub fn take_transfer(&mut self, link: LinkId, transfer: &Transfer, payload: &[u8], shared: &mut Shared) -> Taken {
        let partial = self.partial.take();
        let mut head = partial.as_ref().map_or_else(|| self.begin_delivery(transfer), |partial| Ok(partial.head))?;
        if transfer.delivery_id.is_some_and(|id| id != head.id) {
            return Err(Condition::INVALID_FIELD.because("a delivery began before the last one on its link had ended"));
        }
        shared.transactions.count_unfinished(head.transaction, -1);
        if transfer.is_aborted {
            return Ok(None);
        }
        head.is_settled |= transfer.is_settled;
        head.transaction = transfer.state.transaction.map(super::transaction_id).or(head.transaction);
        let limit = shared.io.broker.message_bytes_max();
        let result = if partial.as_ref().map_or(0, |partial| partial.payload.len()) + payload.len() > limit {
            Err(Condition::MESSAGE_SIZE_EXCEEDED
                .because(format!("the message is larger than the max-message-size of {limit} bytes")))
        } else if partial.is_none() && !transfer.has_more {
            self.take_message(link, head, payload, shared)
        } else {
            let mut partial = partial.unwrap_or_else(|| Partial { head, payload: Vec::new(), permit: None }.into());
            partial.payload.extend_from_slice(payload);
            if transfer.has_more {
                partial.head = head;
                shared.transactions.count_unfinished(head.transaction, 1);
                shared.io.broker.unfinished().hold(&mut partial.permit, payload.len())?;
                self.partial = Some(partial);
                return Ok(None);
            }
            self.take_message(link, head, &partial.payload, shared)
        };
        result.or_else(|failure| refuse(link, head, failure, shared).map(|()| None))
    }

    #[inline]
    fn take_message(&self, link: LinkId, head: Head, payload: &[u8], shared: &mut Shared) -> Taken {
        let named = std::cell::OnceCell::new();
        let (arrival, address) = match &self.sink {
            Sink::Fixed(address) => (Arrival::checked(payload)?, address),
            Sink::Anonymous => {
                let arrival = Arrival::checked(payload)?;
                let (address, kind) = arrival.to()?;
                // A JMS sender expects its queue to be made, whether or not its link names it.
                if kind.is_some()
                    && address.is_bare
                    && !shared.declared.contains(&(address.key.clone(), address.topic.clone()))
                {
                    declare_if_bare(&address, shared)
                        .into_iter()
                        .for_each(|bind| shared.requests.ask(bind, Awaited::Nothing));
                    (shared.declared.len() >= DECLARED_MAX).then(|| shared.declared.clear());
                    shared.declared.insert((address.key.clone(), address.topic.clone()));
                }
                (arrival, named.get_or_init(|| address))
            }
            Sink::Management => {
                management::take_request(link, payload, shared)?;
                (!head.is_settled).then(|| shared.put_disposition(link.0, true, [head.id; 2], Some(Verdict::Accepted)));
                return Ok(None);
            }
            Sink::Coordinator => return Instruction::parse(link.1, head.id, payload).map(Some),
        };
        let Shared { io, publishing_rights: rights, requests, transactions, .. } = shared;
        let write = |out: &mut Vec<u8>| put_publish(out, &arrival, address, io, rights.as_deref());
        match head.transaction {
            Some(id) => {
                transactions.stage(id, io.broker.unfinished(), write)?;
                (!head.is_settled)
                    .then(|| shared.put_disposition(link.0, true, [head.id; 2], Some(Verdict::AcceptedIn(id))));
            }
            None => {
                requests.gatherer.has_replies |= address.queue().is_some_and(|queue| is_reply_address(queue));
                write(requests.gatherer.records())?;
                requests.publish(Unconfirmed { link, first_id: head.id, count: 1, is_settled: head.is_settled });
            }
        }
        Ok(None)
    }
}

#[inline]
fn put_publish(
    out: &mut Vec<u8>,
    arrival: &Arrival,
    destination: &Address,
    Io { broker, facts, .. }: &Io,
    rights: Option<&Rights>,
) -> Result<(), Failure> {
    let start = out.len();
    // Headers are left out of the check, since an application property may be called CC and have any type.
    let validate = |properties: &Properties| {
        let verdict = broker.validate(&properties.with(Property::Headers, None), 0);
        verdict.map_err(|fault| Condition::UNAUTHORIZED_ACCESS.because(fault.text))?;
        if properties.get(Property::ReplyTo) == Some(REPLY_QUEUE) {
            return Err(no_pseudo_queue());
        }
        check_scheduling(properties.headers()).map_err(|fault| Condition::INVALID_FIELD.because(fault.text))
    };
    arrival.put_publish(out, destination, container_id(facts), || broker.wall_millis(), validate)?;
    let verdict = rights.map_or(Ok(()), |rights| check_publishes(rights, &out[start..]).1);
    Ok(verdict.inspect_err(|_| out.truncate(start))?)
}

/// Rejects a delivery. Returns the failure if it ends the link: it is a wire error, or the sender would not hear of it.
fn refuse(link: LinkId, head: Head, failure: Failure, shared: &mut Shared) -> Result<(), Failure> {
    if let Some(id) = head.transaction {
        shared.transactions.fail(id, &failure);
    }
    if !head.is_settled {
        shared.put_disposition(link.0, true, [head.id; 2], Some(Verdict::Rejected(&failure)));
    }
    let is_of_the_wire = [Condition::DECODE_ERROR, Condition::MESSAGE_SIZE_EXCEEDED].contains(&failure.condition);
    if head.is_settled || is_of_the_wire { Err(failure) } else { Ok(()) }
}
