//! Consumers and their deliveries.

use super::channel::Awaited;
use super::session::Submission;
use super::{Channel, Subscribe, queue_name};
use crate::runtime::Guard;
use crate::shared::content::{Error, Message, parse};
use bytes::Bytes;
use futures_core::Stream;
use lockstep_protocol::Name;
use lockstep_protocol::channel::{Reply, Request};
use lockstep_protocol::log::Outcome;
use lockstep_protocol::message::OFFSET_HEADER;
use std::borrow::Cow;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use tokio::sync::mpsc;

/// A [`Stream`] of a queue's messages. Dropping it cancels the consumer, and requeues what it had not yielded.
///
/// The stream ends when the broker cancels the consumer, because its queue was deleted or it passed the consumer
/// timeout. If the channel is closed, the stream yields that error first.
pub struct Consumer {
    channel: Channel,
    tag: Name,
    submissions: mpsc::UnboundedReceiver<Submission>,
    next_tag: u64,
    messages: std::vec::IntoIter<(Bytes, bool)>,
    /// Counts `messages` against the consumer's credit until they are used up. The lock only makes it `Sync`.
    credit: parking_lot::Mutex<Option<Guard>>,
    has_ended: bool,
    /// The offset that the stream's next message had when the consumer began.
    pub(super) began_before: Option<u64>,
}

/// A message that you hold until you settle it. Dropping the delivery is a [`nack`](Self::nack).
///
/// Settling does not wait, and like any ack it may be lost in a crash, after which the message comes again. To know
/// that a settlement is safe, make it in a [`Transaction`](super::Transaction), or await a later request on the same
/// channel.
#[derive(Debug)]
pub struct Delivery {
    message: Message,
    stored: Bytes,
    is_redelivered: bool,
    pub(super) channel: Channel,
    /// The delivery tag, which is absent once the delivery is settled.
    pub(super) tag: Option<u64>,
}

impl Consumer {
    pub(super) async fn start(channel: &Channel, subscribe: &Subscribe) -> Result<Self, Error> {
        let tag = Name::from(channel.session().new_tag().to_string());
        let ([qos, consume], (sender, submissions)) = (subscribe.requests(tag.clone())?, mpsc::unbounded_channel());
        let answer = {
            let mut state = channel.session().state();
            state.ask(qos)?;
            state.consumers.insert(tag.clone(), sender);
            state.ask(consume)?
        };
        // From here on, dropping this future drops the consumer, which cancels it.
        let (messages, credit) = Default::default();
        let mut consumer = Self {
            began_before: None,
            channel: channel.clone(),
            tag,
            submissions,
            next_tag: 0,
            messages,
            credit,
            has_ended: false,
        };
        if let Reply::Stream(stream) = Awaited(channel, answer).take().await? {
            consumer.began_before = Some(stream.next);
        }
        Ok(consumer)
    }

    /// Returns the next item of the stream, without the need for an extension trait.
    pub async fn next(&mut self) -> Option<Result<Delivery, Error>> {
        std::future::poll_fn(|context| Pin::new(&mut *self).poll_next(context)).await
    }
}

impl Stream for Consumer {
    type Item = Result<Delivery, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        loop {
            if let Some((stored, is_redelivered)) = self.messages.next() {
                self.next_tag += 1;
                let delivery = Delivery::new(self.channel.clone(), self.next_tag - 1, stored, is_redelivered);
                return Poll::Ready(Some(Ok(delivery)));
            }
            *self.credit.get_mut() = None;
            let submission = ready!(self.submissions.poll_recv(context));
            // What a closed channel held has gone back to its queue.
            match (submission, self.channel.session().error()) {
                (Some(Submission { first_tag, messages, credit }), None) => {
                    (self.next_tag, self.messages, self.credit) = (first_tag, messages.into_iter(), credit.into());
                }
                (_, error) => {
                    return Poll::Ready(error.filter(|_| !std::mem::replace(&mut self.has_ended, true)).map(Err));
                }
            }
        }
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        let mut state = self.channel.session().state();
        state.consumers.remove(&self.tag);
        state.ask_and_forget(Request::Cancel(self.tag.clone()));
        state.requeue(self.next_tag, self.messages.len());
        while let Ok(Submission { first_tag, messages, .. }) = self.submissions.try_recv() {
            state.requeue(first_tag, messages.len());
        }
    }
}

impl std::fmt::Debug for Consumer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Consumer").finish_non_exhaustive()
    }
}

impl Delivery {
    pub(super) fn new(channel: Channel, tag: u64, stored: Bytes, is_redelivered: bool) -> Self {
        Self { message: Message::stored_in(&stored, &parse(&stored)), stored, is_redelivered, channel, tag: Some(tag) }
    }

    /// The exchange to which the message was published.
    pub fn exchange(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(parse(&self.stored).exchange)
    }

    /// The routing key with which the message was published.
    pub fn routing_key(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(parse(&self.stored).routing_key)
    }

    /// The message's offset, if it comes from a stream.
    pub fn offset(&self) -> Option<u64> {
        parse(&self.stored).parsed_properties().headers().get(OFFSET_HEADER)?.as_integer()?.try_into().ok()
    }

    /// Whether the message may have been delivered before.
    pub fn is_redelivered(&self) -> bool {
        self.is_redelivered
    }

    /// The message, which can be cloned and published again. Its methods can also be called on the delivery.
    pub fn message(&self) -> &Message {
        &self.message
    }

    /// Acknowledges the message, which removes it from its queue.
    pub fn ack(mut self) {
        self.settle(Outcome::Ack);
    }

    /// Puts the message back in its place in the queue, to be delivered again.
    pub fn nack(self) {}

    /// Dead-letters the message, or drops it if its queue has no dead-letter exchange.
    pub fn reject(mut self) {
        self.settle(Outcome::Discard);
    }

    fn settle(&mut self, outcome: Outcome) {
        if let Some(tag) = self.tag.take() {
            self.channel.session().state().tell(Request::settle(tag, outcome));
        }
    }
}

impl std::ops::Deref for Delivery {
    type Target = Message;

    fn deref(&self) -> &Message {
        &self.message
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        self.settle(Outcome::Fail);
    }
}

impl Channel {
    /// Starts a consumer.
    pub async fn consume(&self, subscribe: impl Into<Subscribe>) -> Result<Consumer, Error> {
        Consumer::start(self, &subscribe.into()).await
    }

    /// Takes the message at the head of the queue, if there is one.
    pub async fn get(&self, queue: &str) -> Result<Option<Delivery>, Error> {
        let reply = self.ask(Request::Get { queue: queue_name(queue)?, no_ack: false }).await?;
        let Reply::Got(Some(got)) = reply else { return Ok(None) };
        Ok(Some(Delivery::new(self.clone(), got.tag, got.stored, got.is_redelivered)))
    }
}
