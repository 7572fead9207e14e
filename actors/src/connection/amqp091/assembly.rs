//! Gathers one channel's frames into inputs. A publish's frames go straight into the record that the log will hold.

use crate::channel::Client;
use crate::mailboxes::Input;
use crate::replica::weight_of_publishes;
use crate::runtime::Permit;
use lockstep_protocol::amqp091::{
    ContentHeader, Method, MethodId, Properties, Property, PublishMethod, REPLY_QUEUE, is_reply_address,
};
use lockstep_protocol::archive::put_long;
use lockstep_protocol::log::PublishDraft;
use lockstep_protocol::{Code, Fault};

/// What is set aside on the word of a content header, before any of the body has come.
const RESERVE_BYTES_MAX: usize = 256 << 10;

/// Smaller bodies are bounded well enough by the number of channels.
const COUNTED_BODY_BYTES_MIN: usize = 64 << 10;

/// Roughly what a method takes in memory beside its arguments.
const METHOD_BYTES: usize = 256;

#[derive(Default)]
pub(super) struct Assembly {
    inputs: Vec<Input>,
    /// Whole publishes, and then the one that is under way.
    records: Vec<u8>,
    expecting: Expecting,
    unfinished_body: Option<Permit>,
    /// The channel has used direct reply-to, so its publishes need a closer look.
    has_replies: bool,
    method_bytes: usize,
    publish_bytes: usize,
    /// The size of the last run of publishes, as a guess at the next.
    last_run_bytes: usize,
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

pub(super) struct Gathered {
    pub inputs: Vec<Input>,
    pub method_bytes: usize,
    pub publish_bytes: usize,
}

impl Assembly {
    pub fn expect_method(&self) -> Result<(), Fault> {
        match self.expecting {
            Expecting::Method | Expecting::Nothing => Ok(()),
            Expecting::Header(_) => Err(unexpected("content header for class 60", "a method")),
            Expecting::Body(..) => Err(unexpected("content body", "a method")),
        }
    }

    pub fn method(&mut self, method: Method, wire_bytes: usize) {
        self.end_run();
        self.method_bytes += wire_bytes + METHOD_BYTES;
        Input::push_method(&mut self.inputs, method);
    }

    #[inline]
    pub fn publish(&mut self, publish: PublishMethod) -> Result<(), Fault> {
        if publish.immediate {
            return Err(Code::NotImplemented.because("immediate=true"));
        }
        if let Expecting::Method = self.expecting {
            if self.records.is_empty() {
                self.records.reserve(self.last_run_bytes);
            }
            let draft =
                PublishDraft::begin(&mut self.records, publish.mandatory, publish.exchange, publish.routing_key);
            self.has_replies |= publish.exchange.is_empty() && is_reply_address(publish.routing_key);
            self.expecting = Expecting::Header(draft);
        }
        Ok(())
    }

    #[inline]
    pub fn header(&mut self, payload: &[u8], client: &Client) -> Result<(), Fault> {
        let draft = match self.expecting {
            Expecting::Header(draft) => draft,
            Expecting::Nothing => return Ok(()),
            Expecting::Method => return Err(unexpected("a method", "a content header")),
            Expecting::Body(..) => return Err(unexpected("content body", "a content header")),
        };
        let ContentHeader { body_len, properties } = ContentHeader::parse(payload)?;
        if let Err(fault) = self.admit(&Properties::checked(properties)?, body_len, client) {
            self.refuse(draft, fault);
            return Ok(());
        }
        put_long(&mut self.records, properties);
        self.records.reserve(RESERVE_BYTES_MAX.min(body_len as usize));
        self.expect_body(draft, body_len as usize);
        Ok(())
    }

    #[inline]
    pub fn body(&mut self, payload: &[u8]) -> Result<(), Fault> {
        match self.expecting {
            Expecting::Body(draft, missing) if payload.len() <= missing => {
                self.records.extend_from_slice(payload);
                self.expect_body(draft, missing - payload.len());
                Ok(())
            }
            Expecting::Body(..) => Err(Code::FrameError.because("the body is longer than its content header says")),
            Expecting::Nothing => Ok(()),
            Expecting::Method => Err(unexpected("a method", "content body")),
            Expecting::Header(_) => Err(unexpected("content header for class 60", "content body")),
        }
    }

    /// All that is complete.
    pub fn take(&mut self) -> Gathered {
        self.end_run();
        let (method_bytes, publish_bytes) =
            (std::mem::take(&mut self.method_bytes), std::mem::take(&mut self.publish_bytes));
        Gathered { inputs: std::mem::take(&mut self.inputs), method_bytes, publish_bytes }
    }

    #[inline]
    fn admit(&mut self, properties: &Properties, body_len: u64, client: &Client) -> Result<(), Fault> {
        client.vet(properties, body_len)?;
        self.has_replies |= properties.get(Property::ReplyTo) == Some(REPLY_QUEUE);
        if body_len as usize >= COUNTED_BODY_BYTES_MIN {
            self.unfinished_body = Some(client.hold_unfinished(body_len as usize)?);
        }
        Ok(())
    }

    #[inline]
    fn expect_body(&mut self, draft: PublishDraft, missing: usize) {
        self.expecting = Expecting::Body(draft, missing);
        if missing == 0 {
            draft.finish(&mut self.records);
            (self.expecting, self.unfinished_body) = (Expecting::Method, None);
        }
    }

    fn refuse(&mut self, draft: PublishDraft, fault: Fault) {
        self.records.truncate(draft.start);
        self.expecting = Expecting::Nothing;
        self.end_run();
        self.inputs.push(Input::Refuse(fault, MethodId::BASIC_PUBLISH));
    }

    fn end_run(&mut self) {
        let whole = match &mut self.expecting {
            Expecting::Header(draft) | Expecting::Body(draft, _) => std::mem::take(&mut draft.start),
            Expecting::Method | Expecting::Nothing => self.records.len(),
        };
        if whole == 0 {
            return;
        }
        self.last_run_bytes = RESERVE_BYTES_MAX.min(self.records.len());
        let mut partial = Vec::new();
        if whole < self.records.len() {
            partial.reserve(self.last_run_bytes);
            partial.extend(self.records.drain(whole..));
        }
        self.publish_bytes += weight_of_publishes(&self.records);
        let records = std::mem::replace(&mut self.records, partial);
        self.inputs.push(if self.has_replies {
            Input::PublishesWithReplies(records)
        } else {
            Input::Publishes(records)
        });
    }
}

fn unexpected(expected: &str, got: &str) -> Fault {
    Code::UnexpectedFrame.because(format!("expected {expected}, got {got} instead"))
}
