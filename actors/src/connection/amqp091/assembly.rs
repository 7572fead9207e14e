//! Puts one channel's publishes together. Their frames go straight into the record that the log will hold.

use crate::channel::{Gatherer, RESERVE_BYTES_MAX, Requests};
use crate::connection::adapter::Broker;
use crate::runtime::Permit;
use crate::shared::content::parse;
use lockstep_protocol::archive::put_long;
use lockstep_protocol::channel::Request;
use lockstep_protocol::limits::SECTION_BYTES_MAX;
use lockstep_protocol::log::{PublishDraft, Record, Records, put_publish};
use lockstep_protocol::message::{Properties, Property, REPLY_QUEUE, is_reply_address};
use lockstep_protocol::wire::amqp091::{ContentHeader, MethodId, PublishMethod, stored_of_whole};
use lockstep_protocol::{Cause, Fault};

/// The smallest body that counts as unfinished data. Smaller ones are bounded well enough by the number of channels.
const COUNTED_BODY_BYTES_MIN: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Assembly {
    /// The gathered requests, whose records end with the publish that is under way.
    pub requests: Gatherer,
    expecting: Expecting,
    unfinished_body: Option<Permit>,
    /// The limit on the body of the message that is under way, if its content is a whole message of AMQP 1.0.
    original_body_max: Option<usize>,
}

#[derive(Clone, Copy, Default)]
enum Expecting {
    #[default]
    Method,
    Header(PublishDraft),
    Body(PublishDraft, usize),
    /// The channel is about to be closed, and its frames mean nothing.
    Nothing,
}

impl Assembly {
    pub fn expect_method(&self) -> Result<(), Fault> {
        match self.expecting {
            Expecting::Method | Expecting::Nothing => Ok(()),
            Expecting::Header(_) => Err(unexpected("content header for class 60", "a method")),
            Expecting::Body(..) => Err(unexpected("content body", "a method")),
        }
    }

    #[inline]
    pub fn publish(&mut self, publish: PublishMethod) -> Result<(), Fault> {
        if publish.immediate {
            return Err(Cause::NotImplemented.because("immediate=true"));
        }
        if let Expecting::Method = self.expecting {
            let PublishMethod { mandatory, exchange, routing_key, .. } = publish;
            let draft = PublishDraft::begin(self.requests.records(), mandatory, exchange, routing_key);
            self.requests.publish_label = MethodId::BASIC_PUBLISH.into();
            self.requests.has_replies |= exchange.is_empty() && is_reply_address(routing_key);
            self.expecting = Expecting::Header(draft);
        }
        Ok(())
    }

    #[inline]
    pub fn header(&mut self, payload: &[u8], broker: &dyn Broker) -> Result<(), Fault> {
        let draft = match self.expecting {
            Expecting::Header(draft) => draft,
            Expecting::Nothing => return Ok(()),
            Expecting::Method => return Err(unexpected("a method", "a content header")),
            Expecting::Body(..) => return Err(unexpected("content body", "a content header")),
        };
        let ContentHeader { body_len, properties, is_original } = ContentHeader::parse(payload)?;
        self.original_body_max = is_original.then(|| broker.message_bytes_max());
        if let Err(fault) = self.admit(&Properties::checked(properties)?, body_len, broker) {
            self.refuse(draft, fault);
            return Ok(());
        }
        put_long(self.requests.records(), properties);
        self.requests.records().reserve(RESERVE_BYTES_MAX.min(body_len as usize));
        self.expect_body(draft, body_len as usize);
        Ok(())
    }

    #[inline]
    pub fn body(&mut self, payload: &[u8]) -> Result<(), Fault> {
        match self.expecting {
            Expecting::Body(draft, missing) if payload.len() <= missing => {
                self.requests.records().extend_from_slice(payload);
                self.expect_body(draft, missing - payload.len());
                Ok(())
            }
            Expecting::Body(..) => Err(Cause::FrameError.because("the body is longer than its content header says")),
            Expecting::Nothing => Ok(()),
            Expecting::Method => Err(unexpected("a method", "content body")),
            Expecting::Header(_) => Err(unexpected("content header for class 60", "content body")),
        }
    }

    /// Returns the requests that are complete.
    pub fn take(&mut self) -> Option<Requests> {
        match &mut self.expecting {
            Expecting::Header(draft) | Expecting::Body(draft, _) => {
                self.requests.take_before(std::mem::take(&mut draft.start))
            }
            Expecting::Method | Expecting::Nothing => self.requests.take(),
        }
    }

    #[inline]
    fn admit(&mut self, properties: &Properties, body_len: u64, broker: &dyn Broker) -> Result<(), Fault> {
        let sections_max = self.original_body_max.map_or(0, |_| 2 * SECTION_BYTES_MAX as u64);
        broker.validate(properties, body_len.saturating_sub(sections_max))?;
        self.requests.has_replies |= properties.get(Property::ReplyTo) == Some(REPLY_QUEUE);
        if body_len as usize >= COUNTED_BODY_BYTES_MIN {
            broker.unfinished().hold(&mut self.unfinished_body, body_len as usize)?;
        }
        Ok(())
    }

    #[inline]
    fn expect_body(&mut self, draft: PublishDraft, missing: usize) {
        self.expecting = Expecting::Body(draft, missing);
        if missing == 0 {
            draft.finish(self.requests.records());
            (self.expecting, self.unfinished_body) = (Expecting::Method, None);
            if let Some(Err(fault)) = self.original_body_max.map(|limit| self.store_as_original(draft.start, limit)) {
                self.refuse(draft, fault);
            }
        }
    }

    /// Replaces the last record, whose body is a whole message of AMQP 1.0.
    #[cold]
    fn store_as_original(&mut self, start: usize, body_max: usize) -> Result<(), Fault> {
        let sent = self.requests.records().split_off(start);
        let Some(Ok(Record::Publish(sent))) = Records::new(&sent).next() else {
            unreachable!("it has just been written")
        };
        let stored = stored_of_whole(&sent.message)?;
        if parse(&stored).body.len() > body_max {
            return Err(
                Cause::PreconditionFailed.because(format!("message is larger than configured max size {body_max}"))
            );
        }
        put_publish(self.requests.records(), sent.mandatory, &parse(&stored));
        Ok(())
    }

    fn refuse(&mut self, draft: PublishDraft, fault: Fault) {
        self.requests.records().truncate(draft.start);
        self.expecting = Expecting::Nothing;
        self.requests.push_labelled(Request::Refuse(fault), MethodId::BASIC_PUBLISH.into(), 0);
    }
}

fn unexpected(expected: &str, got: &str) -> Fault {
    Cause::UnexpectedFrame.because(format!("expected {expected}, got {got} instead"))
}
