//! Links on which the client receives. The machine holds their credit, so it checks out only what may be sent.

use super::Shared;
use super::browser::Browsing;
use super::handshake::shortened;
use super::requests::{Awaited, LinkId};
use super::session::{LinkState, Role, Session, Stage};
use super::settlement::Unsettled;
use crate::channel::{Input, parse};
use crate::runtime::Guard;
use bytes::Bytes;
use lockstep_protocol::amqp10::{Attach, Condition, Descriptor, Flow, put_departure, put_frame_with};
use lockstep_protocol::amqp091::Method;
use lockstep_protocol::{Name, log::Outcome};

/// The most that a transfer's frame takes beside its payload.
const TRANSFER_BYTES_MAX: usize = 48;

pub(super) struct Outbound {
    /// The link's id and name.
    pub consumer: Name,
    pub browsing: Option<Browsing>,
    pub default_outcome: Option<Outcome>,
    is_presettled: bool,
    message_bytes_max: Option<u64>,
    /// Both count from the link's beginning, and do not wrap.
    pub delivery_count: u64,
    pub allowed_through: u64,
    pub is_draining: bool,
    /// The channel has yet to hear of the last change, or is to answer it.
    is_news: bool,
    owes_echo: bool,
}

pub(super) enum Waiting {
    Delivery(Delivery),
    /// An answer to the client's flow, which must not overtake the deliveries.
    Flow {
        handle: u32,
        drained: Option<u64>,
    },
    /// The machine could not finish this link's drain until more of its deliveries had been written.
    Drain(u32),
    /// To be dropped when all before it has been written.
    Guard(Guard),
}

pub(super) struct Delivery {
    pub handle: u32,
    /// The channel's. A copy has none.
    pub tag: Option<u64>,
    pub stored: Bytes,
    pub is_redelivered: bool,
    /// Its id and how much of its payload has gone, once any has.
    pub progress: Option<(u32, usize)>,
}

impl Outbound {
    pub fn new((channel, handle): LinkId, attach: &Attach) -> Self {
        Self {
            consumer: format!("{channel}.{handle}.{}", shortened(attach.name).to_text()).into(),
            browsing: None,
            default_outcome: None,
            is_presettled: attach.sender_mode == Attach::SETTLED,
            message_bytes_max: attach.message_bytes_max,
            delivery_count: 0,
            allowed_through: 0,
            is_draining: false,
            is_news: false,
            owes_echo: false,
        }
    }

    pub fn link_of(consumer: &[u8]) -> Option<LinkId> {
        let mut numbers =
            consumer.split(|byte| *byte == b'.').map(|digits| std::str::from_utf8(digits).unwrap_or_default());
        Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
    }

    pub fn browse(&mut self, queue: Name) {
        self.browsing = Some(Browsing::new(queue));
    }

    pub fn credit(&self) -> u32 {
        u32::try_from(self.allowed_through.saturating_sub(self.delivery_count)).unwrap_or(u32::MAX)
    }

    pub fn take_flow(&mut self, flow: &Flow, link: LinkId, shared: &mut Shared) {
        let unseen = (self.delivery_count as u32).wrapping_sub(flow.delivery_count.unwrap_or(0)) as i32;
        let through = self.delivery_count.saturating_add_signed(i64::from(flow.credit) - i64::from(unseen));
        self.is_news |= std::mem::replace(&mut self.allowed_through, through) != through;
        self.is_draining = flow.drain;
        self.owes_echo |= flow.echo && !flow.drain;
        self.ask_to_drain(link, shared);
    }

    fn ask_to_drain(&mut self, link: LinkId, shared: &mut Shared) {
        if self.is_draining && self.browsing.is_none() {
            let through = self.allowed_through;
            let allow = Input::Allow { consumer: self.consumer.clone(), through, drain: true };
            shared.requests.ask_with(allow, Awaited::Flow { link, drained: Some(through) });
            self.is_news = false;
        }
    }

    /// Many clients give credit after each message, and only the last of those flows needs a command.
    pub fn pass_on_credit(&mut self, link: LinkId, stage: Stage, shared: &mut Shared) {
        let through = self.allowed_through;
        match &mut self.browsing {
            Some(browsing) if stage == Stage::Open => browsing.go_on(link, through, self.is_draining, shared),
            None if std::mem::take(&mut self.is_news) => {
                shared.requests.tell(Input::Allow { consumer: self.consumer.clone(), through, drain: false });
            }
            _ => {}
        }
        if std::mem::take(&mut self.owes_echo) {
            shared.requests.ask_barrier(Awaited::Flow { link, drained: None });
        }
    }

    pub fn let_go(&mut self, shared: &mut Shared) {
        if self.browsing.take().is_none() {
            shared
                .requests
                .tell(Input::Method(Method::BasicCancel { consumer_tag: self.consumer.clone(), no_wait: true }));
        }
    }
}

impl Session {
    pub fn outbound(&mut self, handle: u32) -> Option<&mut Outbound> {
        match self.links.get_mut(&handle).filter(|link| link.stage == Stage::Open).map(|link| &mut link.role) {
            Some(Role::Outbound(outbound)) => Some(outbound),
            _ => None,
        }
    }

    /// As far as the client's window allows.
    pub fn send_backlog(&mut self, shared: &mut Shared) {
        let mut head = Vec::new();
        while let Some(waiting) = self.backlog.pop_front() {
            match waiting {
                Waiting::Delivery(mut delivery) => {
                    if self.remote_window == 0 || !self.send(&mut delivery, &mut head, shared) {
                        return self.backlog.push_front(Waiting::Delivery(delivery));
                    }
                }
                Waiting::Flow { handle, drained } => {
                    let Some(link) = self.outbound(handle) else { continue };
                    link.delivery_count = link.delivery_count.max(drained.unwrap_or(0));
                    let state = LinkState(handle, link.delivery_count as u32, link.credit(), drained.is_some());
                    self.put_flow(Some(state), shared);
                }
                Waiting::Drain(handle) => {
                    let id = (self.channel, handle);
                    self.outbound(handle).into_iter().for_each(|link| link.ask_to_drain(id, shared));
                }
                Waiting::Guard(_) if shared.outgoing.is_empty() => {}
                Waiting::Guard(guard) => shared.outgoing.guards.push(guard),
            }
        }
    }

    /// Whether it is done with. `head` is only a buffer.
    #[inline]
    fn send(&mut self, delivery: &mut Delivery, head: &mut Vec<u8>, shared: &mut Shared) -> bool {
        let (handle, tag, number) = (delivery.handle, delivery.tag, self.unsettled.last_number());
        let mut give_back = || tag.into_iter().for_each(|tag| shared.requests.settle(tag, Outcome::Release));
        let Some(link) = self.outbound(handle) else {
            give_back();
            return true;
        };
        head.clear();
        let tail = put_departure(head, &parse(&delivery.stored), delivery.is_redelivered);
        let (total, is_settled) = (head.len() + tail.len(), link.is_presettled);
        if let Some(limit) = link.message_bytes_max.filter(|limit| total as u64 > *limit) {
            give_back();
            let cause = format!("a message of {total} bytes is larger than the link's max-message-size of {limit}");
            self.close_link(handle, Some(Condition::MESSAGE_SIZE_EXCEEDED.because(cause)), true, shared);
            return true;
        }
        let (id, mut sent) = delivery.progress.unwrap_or((number as u32, 0));
        if delivery.progress.is_none() {
            link.delivery_count += 1;
            _ = if is_settled { self.unsettled.skip() } else { self.unsettled.push(Unsettled::new(handle, tag)) };
        }
        while sent < total && self.remote_window > 0 {
            let end = total.min(sent + shared.facts.frame_max as usize - TRANSFER_BYTES_MAX);
            let parts = [
                &head[sent.min(head.len())..end.min(head.len())],
                &tail[sent.saturating_sub(head.len())..end.saturating_sub(head.len())],
            ];
            put_frame_with(
                &mut shared.outgoing.buffer,
                self.channel,
                Descriptor::Transfer,
                |fields| {
                    _ = fields
                        .uint(handle)
                        .uint(id)
                        .binary(&id.to_be_bytes())
                        .uint(0)
                        .bool(is_settled)
                        .bool(end < total)
                },
                parts,
            );
            (sent, self.remote_window, self.next_outgoing_id) =
                (end, self.remote_window - 1, self.next_outgoing_id.wrapping_add(1));
        }
        // One that is not settled in advance is among the unsettled from now on.
        (delivery.progress, delivery.tag) = (Some((id, sent)), tag.filter(|_| is_settled));
        delivery.tag.take_if(|_| sent == total).into_iter().for_each(|tag| shared.requests.settle(tag, Outcome::Ack));
        sent == total
    }
}
