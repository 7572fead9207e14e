//! Links on which the client receives. The machine holds their credit, so it checks out only what may be sent.

use super::Shared;
use super::browser::Browsing;
use super::handshake::shortened;
use super::link::{LinkId, Stage};
use super::requests::Awaited;
use crate::mailboxes::Input;
use lockstep_protocol::Name;
use lockstep_protocol::amqp10::{Attach, Flow};
use lockstep_protocol::amqp091::Method;
use lockstep_protocol::log::Outcome;

pub(super) struct Outbound {
    /// The link's id and name.
    pub consumer: Name,
    pub browsing: Option<Browsing>,
    pub default_outcome: Option<Outcome>,
    pub is_presettled: bool,
    pub message_bytes_max: Option<u64>,
    /// Both count from the link's beginning, and do not wrap.
    pub delivery_count: u64,
    pub allowed_through: u64,
    pub is_draining: bool,
    /// The channel has yet to hear of the last change, or is to answer it.
    is_news: bool,
    owes_echo: bool,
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

    pub fn ask_to_drain(&mut self, link: LinkId, shared: &mut Shared) {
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
