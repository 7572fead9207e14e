//! A session's transfers, in and out.

use super::deliveries::{Delivery, Unsettled, Waiting};
use super::inbound::{CREDIT, Taken};
use super::outbound::Outbound;
use super::requests::Enlisted;
use super::session::{Role, Session};
use super::{LinkState, Shared, Stage};
use crate::shared::content::parse;
use lockstep_protocol::log::Outcome;
use lockstep_protocol::wire::amqp10::{
    Condition, Descriptor, Transfer, Verdict, Writer, put_departure, put_frame_with,
};

/// The most that a transfer's frame takes beside its payload.
const TRANSFER_BYTES_MAX: usize = 72;

impl Session {
    pub fn is_for_publishes(&self, handle: u32) -> bool {
        let role = self.links.get(&handle).map(|link| &link.role);
        !matches!(role, Some(Role::Inbound(inbound)) if !inbound.is_for_publishes())
    }

    /// Takes a transfer. A failure of its link closes only that link.
    #[inline]
    pub fn take_transfer(&mut self, transfer: &Transfer, payload: &[u8], shared: &mut Shared) -> Taken {
        self.count_transfer()?;
        let (handle, link) = (transfer.handle, Self::link(&mut self.links, transfer.handle)?);
        let result = match &mut link.role {
            _ if link.stage > Stage::Open => {
                Err(Condition::ILLEGAL_STATE.because("a message was sent on a link that had failed"))
            }
            Role::Outbound(_) => Err(Condition::ILLEGAL_STATE.because("a transfer came from a link's receiver")),
            Role::Inbound(inbound) => {
                let result = inbound.take_transfer((self.channel, handle), transfer, payload, shared);
                if inbound.credit == CREDIT / 2 {
                    self.dirty.insert(handle);
                }
                result
            }
        };
        result.or_else(|failure| {
            shared.transactions.fail_for(&transfer.state, &failure);
            self.close_link(handle, Some(failure), true, shared);
            Ok(None)
        })
    }

    pub fn outbound(&mut self, handle: u32) -> Option<&mut Outbound> {
        match self.links.get_mut(&handle).filter(|link| link.stage == Stage::Open).map(|link| &mut link.role) {
            Some(Role::Outbound(outbound)) => Some(outbound),
            _ => None,
        }
    }

    /// Sends the backlog, as far as the client's window allows.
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
                    let state = LinkState { is_drained: drained.is_some(), ..link.state(handle) };
                    self.put_flow(Some(state), shared);
                }
                Waiting::Turn { handle, is_active } => {
                    let Some(state) = self.outbound(handle).map(|link| link.state(handle)) else { continue };
                    self.put_flow(Some(LinkState { is_active: Some(is_active), ..state }), shared);
                }
                Waiting::Drain(handle) => self.outbound(handle).into_iter().for_each(|link| link.ask_to_drain(shared)),
                Waiting::Guard(guard) => shared.io.output.guards.push(guard),
            }
        }
    }

    /// Sends a delivery as far as the window allows, and returns whether it is finished. `head` is only a buffer.
    #[inline]
    fn send(&mut self, delivery: &mut Delivery, head: &mut Vec<u8>, shared: &mut Shared) -> bool {
        let (handle, tag, number) = (delivery.handle, delivery.tag, self.unsettled.last_number());
        let mut give_back = || tag.into_iter().for_each(|tag| shared.requests.settle(tag, Outcome::Release));
        let Some(link) = self.outbound(handle) else {
            give_back();
            return true;
        };
        head.clear();
        let tail = match delivery.is_payload {
            true => &delivery.content[..],
            false => put_departure(head, &parse(&delivery.content), delivery.is_redelivered),
        };
        let (total, is_settled) = (head.len() + tail.len(), link.is_presettled);
        if let Some(limit) = link.message_bytes_max.filter(|limit| total as u64 > *limit) {
            give_back();
            let cause = format!("a message of {total} bytes is larger than the link's max-message-size of {limit}");
            self.close_link(handle, Some(Condition::MESSAGE_SIZE_EXCEEDED.because(cause)), true, shared);
            return true;
        }
        let (id, mut sent) = delivery.progress.unwrap_or((number as u32, 0));
        let transaction = link.acquires_in.filter(|id| sent == 0 && shared.transactions.is_open(*id));
        if let Some(Err(failure)) = transaction.map(|id| shared.transactions.reserve(id, shared.io.broker.unfinished()))
        {
            tag.into_iter().for_each(|tag| shared.requests.settle(tag, Outcome::Release));
            self.close_link(handle, Some(failure), true, shared);
            return true;
        }
        if delivery.progress.is_none() {
            link.delivery_count += 1;
            let unsettled = Unsettled { handle, tag, enlisted_in: None, is_forgotten: false };
            _ = if is_settled { self.unsettled.skip() } else { self.unsettled.push(unsettled) };
        }
        let mut tag = tag;
        if let Some((transaction, acquired)) =
            transaction.zip(tag.take_if(|_| is_settled && transaction.is_some()).or(tag))
        {
            let place = (!is_settled).then_some((self.channel, number + 1));
            shared
                .transactions
                .acquire(transaction, Enlisted { place, tag: acquired, outcome: Outcome::Ack, annotations: None });
        }
        while sent < total && self.remote_window > 0 {
            let end = total.min(sent + shared.io.facts.frame_max as usize - TRANSFER_BYTES_MAX);
            let parts = [
                &head[sent.min(head.len())..end.min(head.len())],
                &tail[sent.saturating_sub(head.len())..end.saturating_sub(head.len())],
            ];
            let fill = |fields: &mut Writer| {
                fields.uint(handle).uint(id).binary(&id.to_be_bytes()).uint(0).bool(is_settled).bool(end < total);
                transaction.map(|id| fields.null().verdict(Verdict::AcquiredIn(id)));
            };
            put_frame_with(&mut shared.io.output.bytes, self.channel, Descriptor::Transfer, fill, parts);
            (sent, self.remote_window, self.next_outgoing_id) =
                (end, self.remote_window - 1, self.next_outgoing_id.wrapping_add(1));
        }
        // A delivery that is not presettled is among the unsettled from now on, and its tag is kept there.
        (delivery.progress, delivery.tag) = (Some((id, sent)), tag.filter(|_| is_settled));
        if let Some(tag) = delivery.tag.take_if(|_| sent == total) {
            shared.requests.settle(tag, Outcome::Ack);
        }
        sent == total
    }
}
