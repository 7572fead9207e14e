//! What an address names: RabbitMQ's two forms, or a queue by its bare name.

use super::{Condition, Failure};
use crate::Name;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode, percent_encode};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// Empty for a queue.
    pub exchange: Name,
    /// The routing key, which for a queue is its name.
    pub key: Name,
    pub is_bare: bool,
}

impl Address {
    pub fn parse(text: &[u8]) -> Result<Self, Failure> {
        let invalid = |cause| {
            let shown = Name::from(&text[..text.len().min(200)]);
            Err(Condition::INVALID_FIELD.because(format!("the address '{shown}' {cause}")))
        };
        if text.starts_with(b"topic://") {
            return Err(Condition::NOT_IMPLEMENTED.because("topics are not implemented; bind a queue to an exchange"));
        } else if text == b"/management" {
            return Err(Condition::NOT_IMPLEMENTED.because("the /management node is not implemented; use the HTTP API"));
        }
        let decode = |part| Name::from(&Vec::from_iter(percent_decode(part))[..]);
        let (exchange, key) = match Vec::from_iter(text.splitn(5, |byte| *byte == b'/'))[..] {
            [[_, ..], ..] => {
                (Name::default(), text.strip_prefix(b"queue://").filter(|name| !name.is_empty()).unwrap_or(text).into())
            }
            [[], b"queues", name @ [_, ..]] => (Name::default(), decode(name)),
            [[], b"exchanges", name @ [_, ..]] => (decode(name), Name::default()),
            [[], b"exchanges", name @ [_, ..], key] => (decode(name), decode(key)),
            _ => return invalid("is not /queues/NAME, /exchanges/NAME, /exchanges/NAME/KEY or a queue's name"),
        };
        if exchange.len().max(key.len()) > u8::MAX.into() {
            return invalid("has a name or key of over 255 bytes");
        }
        Ok(Self { exchange, key, is_bare: !text.starts_with(b"/") })
    }

    pub fn queue(&self) -> Option<&Name> {
        self.exchange.is_empty().then_some(&self.key)
    }

    pub fn of_queue(name: &[u8]) -> String {
        format!("/queues/{}", percent_encode(name, ESCAPED))
    }
}
