//! An AMQP 1.0 session: its windows, its reports, and how it and its links end.

use super::deliveries::{Delivery, Unsettled, Waiting};
use super::inbound::Inbound;
use super::outbound::{Origin, Outbound};
use super::requests::Awaited;
use super::{LinkState, Shared, Stage};
use crate::runtime::Guard;
use lockstep_protocol::Name;
use lockstep_protocol::channel::Request;
use lockstep_protocol::ledger::Ledger;
use lockstep_protocol::peer::{LinkReport, SessionReport};
use lockstep_protocol::wire::amqp10::{Begin, Condition, Descriptor, Failure, Flow, Writer};
use std::collections::{BTreeMap, BTreeSet, VecDeque};

pub(super) const HANDLE_MAX: u32 = 4095;

/// The window in frames. It is renewed as they are read, since credit and not reading are what hold a sender back.
const INCOMING_WINDOW: u32 = 16_384;

/// The largest window that fits in a signed number, where some clients keep it.
const OUTGOING_WINDOW: u32 = i32::MAX as u32;

/// A session. The broker uses the client's numbers for its own ends of sessions and links.
pub(super) struct Session {
    pub channel: u16,
    pub stage: Stage,
    pub is_ended_by_client: bool,
    pub links: BTreeMap<u32, Link>,
    next_incoming_id: u32,
    incoming_window: u32,
    pub next_outgoing_id: u32,
    pub remote_window: u32,
    /// What waits for the remote window, in order.
    pub backlog: VecDeque<Waiting>,
    /// The unsettled deliveries by number. A delivery's id is its number less one.
    pub unsettled: Ledger<Unsettled>,
    /// The latest deliveries that have been requeued, perhaps without the client knowing.
    pub requeued: BTreeSet<u64>,
    /// Up to this number, any delivery that is not unsettled may be an earlier one of those.
    pub last_taken_back: u64,
    /// The links whose credit is to be checked once the frames that have come are taken.
    pub dirty: BTreeSet<u32>,
    /// Counts the session against the limits on channels.
    _counted: Guard,
}

pub(super) struct Link {
    pub name: Name,
    pub address: Option<Name>,
    pub stage: Stage,
    pub is_detached_by_client: bool,
    /// A dynamic node or a subscription that lives as long as the link.
    pub own_queue: Option<Name>,
    pub role: Role,
}

pub(super) enum Role {
    Inbound(Inbound),
    Outbound(Outbound),
}

impl Session {
    pub fn begin(channel: u16, begin: &Begin, shared: &mut Shared) -> Result<Self, Failure> {
        let counted = shared.io.broker.count_channel()?;
        shared.put(channel, Descriptor::Begin, |fields| {
            fields.ushort(channel).uint(0).uint(INCOMING_WINDOW).uint(OUTGOING_WINDOW).uint(HANDLE_MAX);
        });
        Ok(Self {
            channel,
            stage: Stage::Open,
            is_ended_by_client: false,
            links: BTreeMap::new(),
            next_incoming_id: begin.next_outgoing_id,
            incoming_window: INCOMING_WINDOW,
            next_outgoing_id: 0,
            remote_window: begin.incoming_window,
            backlog: VecDeque::new(),
            unsettled: Ledger::default(),
            requeued: BTreeSet::new(),
            last_taken_back: 0,
            dirty: BTreeSet::new(),
            _counted: counted,
        })
    }

    #[inline]
    pub fn count_transfer(&mut self) -> Result<(), Failure> {
        let exceeded = || Condition::WINDOW_VIOLATION.because("a transfer is beyond the incoming-window");
        self.incoming_window = self.incoming_window.checked_sub(1).ok_or_else(exceeded)?;
        self.next_incoming_id = self.next_incoming_id.wrapping_add(1);
        Ok(())
    }

    #[inline]
    pub fn link(links: &mut BTreeMap<u32, Link>, handle: u32) -> Result<&mut Link, Failure> {
        let link = links.get_mut(&handle).filter(|link| !link.is_detached_by_client);
        link.ok_or_else(|| Condition::UNATTACHED_HANDLE.because(format!("no link has the handle {handle}")))
    }

    pub fn take_flow(&mut self, flow: &Flow, shared: &mut Shared) -> Result<(), Failure> {
        let on_their_way = self.next_outgoing_id.wrapping_sub(flow.next_incoming_id);
        if (on_their_way as i32) < 0 {
            return Err(Condition::WINDOW_VIOLATION.because("the next-incoming-id is beyond what has been sent"));
        }
        self.remote_window = flow.incoming_window.saturating_sub(on_their_way);
        let Some(handle) = flow.handle else {
            flow.echo.then(|| self.put_flow(None, shared));
            return Ok(());
        };
        if (flow.drain || flow.echo) && self.remote_window == 0 && !self.backlog.is_empty() {
            if !shared.waiting_flows.has_room() {
                let cause = format!("{} flows wait for an incoming-window", super::WAITING_FLOWS_MAX);
                return Err(Condition::RESOURCE_LIMIT_EXCEEDED.because(cause));
            }
            self.backlog.push_back(Waiting::Guard(Box::new(shared.waiting_flows.take(1))));
        }
        let (link, transaction) = (Self::link(&mut self.links, handle)?, flow.properties.entry("txn-id").as_binary());
        match &mut link.role {
            _ if link.stage > Stage::Open => {}
            _ if let Some(Err(failure)) = transaction.map(|id| shared.transactions.check_open(id)) => {
                self.close_link(handle, Some(failure), true, shared)
            }
            Role::Inbound(inbound) => inbound.take_flow(flow),
            Role::Outbound(outbound) => outbound.take_flow(flow, shared),
        }
        self.dirty.insert(handle);
        Ok(())
    }

    pub fn put_flow(&mut self, link: Option<LinkState>, shared: &mut Shared) {
        self.incoming_window = INCOMING_WINDOW;
        shared.put(self.channel, Descriptor::Flow, |fields| {
            fields.uint(self.next_incoming_id).uint(INCOMING_WINDOW).uint(self.next_outgoing_id).uint(OUTGOING_WINDOW);
            if let Some(LinkState { handle, count, credit, is_drained, is_active }) = link {
                fields.uint(handle).uint(count).uint(credit).null().bool(is_drained);
                is_active.map(|is_active| fields.null().map(|it| _ = it.symbol("rabbitmq:active").bool(is_active)));
            }
        });
    }

    /// Sends the backlog and renews credit and windows, once for all the frames and events since the last call.
    pub fn catch_up(&mut self, shared: &mut Shared) {
        if self.stage != Stage::Open {
            return;
        }
        while let Some(handle) = self.dirty.pop_first() {
            let Some(link) = self.links.get_mut(&handle) else { continue };
            let state = match (&mut link.role, link.stage) {
                (Role::Inbound(inbound), Stage::Open) => inbound.renew_credit(handle, shared.is_blocked),
                (Role::Outbound(outbound), Stage::Open) => {
                    outbound.pass_on_credit((self.channel, handle), shared);
                    outbound.release_held(handle, &mut self.backlog);
                    None
                }
                _ => None,
            };
            if let Some(state) = state {
                self.put_flow(Some(state), shared);
            }
        }
        self.send_backlog(shared);
        if self.incoming_window < INCOMING_WINDOW / 2 {
            self.put_flow(None, shared);
        }
    }

    /// Keeps a delivery that is in no queue until its link has credit for it.
    pub fn hold(&mut self, delivery: Delivery, shared: &mut Shared) {
        let (handle, permit) = (delivery.handle, shared.backlogs.take(delivery.bytes()));
        if !shared.backlogs.has_room() {
            let cause = format!("replies of more than {} bytes wait for the client's credit", super::BACKLOG_BYTES_MAX);
            return self.close_link(handle, Some(Condition::RESOURCE_LIMIT_EXCEEDED.because(cause)), true, shared);
        }
        self.outbound(handle).into_iter().zip([(delivery, permit)]).for_each(|(link, held)| link.held.push_back(held));
        self.dirty.insert(handle);
    }

    pub fn renew_all_credit(&mut self, shared: &mut Shared) {
        self.dirty.extend(self.links.keys());
        self.catch_up(shared);
    }

    pub fn take_detach(&mut self, handle: u32, is_closing: bool, shared: &mut Shared) -> Result<(), Failure> {
        let link = Self::link(&mut self.links, handle)?;
        link.is_detached_by_client = true;
        match link.stage {
            Stage::Closed => drop(self.links.remove(&handle)),
            _ => self.close_link(handle, None, is_closing, shared),
        }
        Ok(())
    }

    pub fn close_link(&mut self, handle: u32, failure: Option<Failure>, is_closing: bool, shared: &mut Shared) {
        if self.release(handle, shared) {
            let (link, mut request) = (&self.links[&handle], Request::Barrier);
            // RabbitMQ's JavaScript client blames a failed link only if its detach comes with the last outcome.
            let is_over = failure.is_some() && matches!(&link.role, Role::Inbound(it) if it.is_for_publishes());
            if let Role::Outbound(outbound) = &link.role {
                // To close the link of a durable subscription is to unsubscribe.
                if let Origin::DurableSubscription(name) = &outbound.origin
                    && is_closing
                    && link.is_detached_by_client
                {
                    request = Request::DeleteQueue { name: name.clone(), if_unused: true, if_empty: false };
                }
                self.take_back(|of| of == handle, shared);
            }
            if let Some(failure) = &failure {
                tracing::info!("detaching a link of {}: {failure}", shared.io.facts.client());
            }
            match is_over && shared.requests.awaited.is_empty() && shared.requests.unconfirmed.is_empty() {
                true => self.put_detach(handle, failure.as_ref(), is_closing, shared),
                false => {
                    shared.requests.ask(request, Awaited::Detach { link: (self.channel, handle), failure, is_closing })
                }
            }
        }
    }

    pub fn put_detach(&mut self, handle: u32, failure: Option<&Failure>, is_closing: bool, shared: &mut Shared) {
        shared.put(self.channel, Descriptor::Detach, |it| {
            _ = it.uint(handle).bool(is_closing).maybe(failure, Writer::failure)
        });
        match self.links.get_mut(&handle) {
            Some(link) if !link.is_detached_by_client => link.stage = Stage::Closed,
            _ => drop(self.links.remove(&handle)),
        }
    }

    pub fn close(&mut self, failure: Option<Failure>, shared: &mut Shared) {
        if self.stage == Stage::Open {
            if let Some(failure) = &failure {
                tracing::info!("ending session {} of {}: {failure}", self.channel, shared.io.facts.client());
            }
            self.release_links(shared);
            self.stage = Stage::Closing;
            shared.transactions.forget_session(self.channel);
            shared.requests.ask_barrier(Awaited::End { channel: self.channel, failure });
        }
    }

    pub fn release_links(&mut self, shared: &mut Shared) {
        self.take_back(|_| true, shared);
        for handle in Vec::from_iter(self.links.keys().copied()) {
            self.release(handle, shared);
        }
    }

    /// Releases what the link holds. Returns false if that was done before.
    fn release(&mut self, handle: u32, shared: &mut Shared) -> bool {
        let Some(link) = self.links.get_mut(&handle).filter(|link| link.stage <= Stage::Open) else { return false };
        link.stage = Stage::Closing;
        match &mut link.role {
            Role::Inbound(inbound) => inbound.release((self.channel, handle), shared),
            Role::Outbound(link) => {
                link.held.clear();
                shared.requests.ask(Request::Cancel(link.consumer.clone()), Awaited::Nothing);
            }
        }
        if let Some(name) = link.own_queue.take() {
            shared.requests.ask(Request::DeleteQueue { name, if_unused: false, if_empty: false }, Awaited::Nothing);
        }
        true
    }
}

pub(super) fn describe_session(session: &Session) -> SessionReport {
    let describe = |(handle, link): (&u32, &Link)| {
        let (is_incoming, delivery_count, credit) = match &link.role {
            Role::Inbound(inbound) => (true, inbound.delivery_count, inbound.credit),
            Role::Outbound(outbound) => (false, outbound.delivery_count as u32, outbound.credit()),
        };
        let (name, address) = (link.name.clone(), link.address.clone());
        LinkReport { handle: *handle, name, is_incoming, address, delivery_count, credit }
    };
    SessionReport {
        channel: session.channel,
        remote_incoming_window: session.remote_window,
        unsettled: session.unsettled.len() as u64,
        links: session.links.iter().filter(|(_, link)| link.stage == Stage::Open).map(describe).collect(),
    }
}
