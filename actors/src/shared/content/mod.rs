//! Messages as applications and plugins see them, and the checks that any message passes before it enters the log.

mod error;
mod message;
mod validation;
mod value;

pub use error::Error;
pub use message::Message;
pub(crate) use validation::{validate_content, validate_message, validate_sender};
pub use value::{Value, fields_of, table_of};

use lockstep_protocol::message as stored;

/// Checks that a string fits in 255 bytes. AMQP would cut a longer one short, and so name something else.
pub(crate) fn short<'a>(what: &str, text: &'a (impl AsRef<[u8]> + ?Sized)) -> Result<&'a [u8], Error> {
    match text.as_ref().len() {
        0..=255 => Ok(text.as_ref()),
        length => Err(Error::Invalid(format!("{what} is {length} bytes long, and the limit is 255"))),
    }
}

#[inline]
pub(crate) fn parse(stored: &[u8]) -> stored::Message<'_> {
    stored::Message::parse(stored).expect("only messages that have been parsed are sent to a channel")
}
