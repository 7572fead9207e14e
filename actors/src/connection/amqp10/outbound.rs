//! Links on which the client receives. The machine holds their credit, so it checks out only what may be sent.
//!
//! Direct replies and management responses are in no queue, and wait here for their credit.

use super::deliveries::{Delivery, Waiting};
use super::handshake::shortened;
use super::requests::Awaited;
use super::{LinkId, LinkState, Shared};
use crate::runtime::Permit;
use lockstep_protocol::Name;
use lockstep_protocol::channel::Request;
use lockstep_protocol::log::Outcome;
use lockstep_protocol::wire::amqp10::{Attach, Flow};
use std::collections::VecDeque;
use std::time::Duration;

/// How long credit that came before the answer to its attach waits for another flow. RabbitMQ's Python client needs
/// that gap, or it calls its message handler while it is still making the consumer.
const EARLY_CREDIT_DELAY: Duration = Duration::from_millis(10);

/// Where a link's messages come from.
#[derive(Default, PartialEq)]
pub(super) enum Origin {
    #[default]
    Queue,
    /// This queue, which is deleted if the client closes the link.
    DurableSubscription(Name),
    DirectReplies,
    Management,
}

#[derive(Default)]
pub(super) struct Outbound {
    /// The consumer's name, which is made of the link's id and name.
    pub consumer: Name,
    pub origin: Origin,
    /// The transaction in which the client acquires its deliveries.
    pub acquires_in: Option<u64>,
    /// What waits for credit that the machine does not hold, and how much of that credit has been used.
    pub held: VecDeque<(Delivery, Permit)>,
    released: u64,
    pub default_outcome: Option<Outcome>,
    /// Whether what the client leaves unsettled when it detaches counts as failed deliveries.
    pub fails_what_is_left: bool,
    pub is_presettled: bool,
    pub message_bytes_max: Option<u64>,
    /// The delivery count and its limit. Both count from the link's beginning, and do not wrap.
    pub delivery_count: u64,
    pub allowed_through: u64,
    pub is_draining: bool,
    /// The channel has yet to hear of the last change of credit.
    is_new: bool,
    pub has_early_credit: bool,
    owes_echo: bool,
}

impl Outbound {
    pub fn new((channel, handle): LinkId, attach: &Attach) -> Self {
        Self {
            consumer: format!("{channel}.{handle}.{}", shortened(attach.name).to_text()).into(),

            is_presettled: attach.sender_mode == Attach::SETTLED,
            message_bytes_max: attach.message_bytes_max,
            ..Self::default()
        }
    }

    pub fn link_of(consumer: &[u8]) -> LinkId {
        let mut numbers =
            consumer.split(|byte| *byte == b'.').map(|it| std::str::from_utf8(it).ok()?.parse::<u32>().ok());
        let mut next = || numbers.next().flatten().expect("the name was made above");
        (next() as u16, next())
    }

    pub fn credit(&self) -> u32 {
        u32::try_from(self.allowed_through.saturating_sub(self.delivery_count)).unwrap_or(u32::MAX)
    }

    pub fn state(&self, handle: u32) -> LinkState {
        LinkState { handle, count: self.delivery_count as u32, credit: self.credit(), ..LinkState::default() }
    }

    pub fn take_flow(&mut self, flow: &Flow, shared: &mut Shared) {
        let unseen = (self.delivery_count as u32).wrapping_sub(flow.delivery_count.unwrap_or(0)) as i32;
        let through = self.delivery_count.saturating_add_signed(i64::from(flow.credit) - i64::from(unseen));
        self.is_new |= std::mem::replace(&mut self.allowed_through, through) != through;
        (self.is_draining, self.has_early_credit) = (flow.drain, false);
        self.acquires_in = flow.properties.entry("txn-id").as_binary().map(super::transaction_id);
        self.owes_echo |= flow.echo && !flow.drain;
        self.ask_to_drain(shared);
    }

    /// The attach has just been answered.
    pub fn delay_early_credit(&mut self, link: LinkId, shared: &mut Shared) {
        self.has_early_credit = self.is_new && !self.owes_echo && !self.holds_its_credit();
        if self.has_early_credit {
            shared.with_early_credit.push(link);
            shared.io.wakes_after = Some(EARLY_CREDIT_DELAY);
        }
    }

    fn holds_its_credit(&self) -> bool {
        matches!(self.origin, Origin::DirectReplies | Origin::Management)
    }

    /// Moves what is held to the session's backlog, as far as the credit goes.
    pub fn release_held(&mut self, handle: u32, backlog: &mut VecDeque<Waiting>) {
        while let Some((delivery, permit)) = self.held.pop_front_if(|_| self.released < self.allowed_through) {
            backlog.extend([Waiting::Delivery(delivery), Waiting::Guard(Box::new(permit))]);
            self.released += 1;
        }
        if self.holds_its_credit() && std::mem::take(&mut self.is_draining) {
            self.released = self.released.max(self.allowed_through);
            backlog.push_back(Waiting::Flow { handle, drained: Some(self.released) });
        }
    }

    pub fn ask_to_drain(&mut self, shared: &mut Shared) {
        if self.is_draining && !self.holds_its_credit() {
            self.allow(true, shared);
        }
    }

    fn allow(&mut self, drain: bool, shared: &mut Shared) {
        shared.requests.tell(Request::Allow { consumer: self.consumer.clone(), through: self.allowed_through, drain });
        self.is_new = false;
    }

    /// Passes on the latest credit. Many clients send a flow after each message, and only the last needs a command.
    pub fn pass_on_credit(&mut self, link: LinkId, shared: &mut Shared) {
        if self.is_new && !self.has_early_credit && !self.holds_its_credit() {
            self.allow(false, shared);
        }
        if std::mem::take(&mut self.owes_echo) {
            shared.requests.ask_barrier(Awaited::Echo(link));
        }
    }
}
