//! Destinations, as RabbitMQ has them.

use crate::topic::TOPIC_EXCHANGE;
use crate::{Cause, Fault, Name};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode, percent_encode};

pub const TEMP_QUEUE: &str = "/temp-queue/";
const REPLY_QUEUE: &str = "/reply-queue/";
const PREFIXES: [&str; 5] = ["/queue/", "/amq/queue/", REPLY_QUEUE, "/topic/", "/exchange/"];
const ESCAPED: &AsciiSet = &CONTROLS.add(b'/').add(b'%');

#[derive(Clone, Debug, PartialEq)]
pub enum Destination {
    /// A queue that is declared when it is first used.
    Queue(Name),
    ExistingQueue(Name),
    Topic(Name),
    Exchange {
        name: Name,
        key: Name,
    },
}

impl Destination {
    pub fn parse(text: &[u8]) -> Result<Self, Fault> {
        let refuse = |why: &str| Err(Cause::SyntaxError.because(format!("destination '{}' {why}", Name::from(text))));
        let Some((prefix, rest)) = PREFIXES.into_iter().find_map(|it| Some((it, text.strip_prefix(it.as_bytes())?)))
        else {
            return refuse("does not begin with /queue/, /topic/, /exchange/, /amq/queue/ or /reply-queue/");
        };
        let parts = match prefix {
            REPLY_QUEUE => vec![Name::from(rest)],
            _ => rest.splitn(3, |byte| *byte == b'/').map(|it| Vec::from_iter(percent_decode(it))[..].into()).collect(),
        };
        Ok(match (prefix, &parts[..]) {
            _ if parts[0].is_empty() => return refuse("has no name"),
            _ if parts.iter().any(|part| part.len() > u8::MAX.into()) => return refuse("has a name of over 255 bytes"),
            _ if parts[0] != parts[0].without_line_breaks() => return refuse("has a line break in a name"),
            ("/queue/", [name]) => Self::Queue(name.clone()),
            ("/topic/", [key]) => Self::Topic(key.clone()),
            ("/exchange/", [name]) => Self::Exchange { name: name.clone(), key: Name::default() },
            ("/exchange/", [name, key]) => Self::Exchange { name: name.clone(), key: key.clone() },
            (_, [name]) => Self::ExistingQueue(name.clone()),
            _ => return refuse("has a slash in a name; write that as %2F, or part a topic's words with dots"),
        })
    }

    /// The exchange and the routing key.
    pub fn address(&self) -> (&[u8], &[u8]) {
        match self {
            Self::Queue(name) | Self::ExistingQueue(name) => (b"", name),
            Self::Topic(key) => (TOPIC_EXCHANGE.as_bytes(), key),
            Self::Exchange { name, key } => (name, key),
        }
    }
}

/// The destination to which a message with this exchange and routing key was sent.
pub(super) fn destination_of(exchange: &[u8], key: &[u8]) -> String {
    let (escaped_exchange, escaped_key) = (percent_encode(exchange, ESCAPED), percent_encode(key, ESCAPED));
    match (exchange, key) {
        ([], _) => format!("/queue/{escaped_key}"),
        _ if exchange == TOPIC_EXCHANGE.as_bytes() => format!("/topic/{escaped_key}"),
        (_, []) => format!("/exchange/{escaped_exchange}"),
        _ => format!("/exchange/{escaped_exchange}/{escaped_key}"),
    }
}

/// A message's `reply-to` as a destination. One from another protocol is the name of a queue.
pub(super) fn reply_destination(reply_to: &[u8]) -> Vec<u8> {
    let is_destination = PREFIXES.iter().any(|prefix| reply_to.starts_with(prefix.as_bytes()));
    [if is_destination { &[] } else { REPLY_QUEUE.as_bytes() }, reply_to].concat()
}
