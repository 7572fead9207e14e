//! Why a delivery is rejected, or a link, session or connection ended.

use super::{Descriptor, Value, Writer};
use crate::{Cause, Fault, Name, archive::Malformed};

/// This limit keeps a frame within the 512 bytes that every peer takes.
const DESCRIPTION_BYTES_MAX: usize = 380;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Condition(&'static str);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} - {description}", condition.0)]
pub struct Failure {
    pub condition: Condition,
    pub description: String,
}

impl Condition {
    pub const INTERNAL_ERROR: Self = Self("amqp:internal-error");
    pub const NOT_FOUND: Self = Self("amqp:not-found");
    pub const UNAUTHORIZED_ACCESS: Self = Self("amqp:unauthorized-access");
    pub const DECODE_ERROR: Self = Self("amqp:decode-error");
    pub const RESOURCE_LIMIT_EXCEEDED: Self = Self("amqp:resource-limit-exceeded");
    pub const NOT_ALLOWED: Self = Self("amqp:not-allowed");
    pub const INVALID_FIELD: Self = Self("amqp:invalid-field");
    pub const NOT_IMPLEMENTED: Self = Self("amqp:not-implemented");
    pub const RESOURCE_LOCKED: Self = Self("amqp:resource-locked");
    pub const PRECONDITION_FAILED: Self = Self("amqp:precondition-failed");
    pub const RESOURCE_DELETED: Self = Self("amqp:resource-deleted");
    pub const ILLEGAL_STATE: Self = Self("amqp:illegal-state");
    pub const FRAME_SIZE_TOO_SMALL: Self = Self("amqp:frame-size-too-small");
    pub const CONNECTION_FORCED: Self = Self("amqp:connection:forced");
    pub const FRAMING_ERROR: Self = Self("amqp:connection:framing-error");
    pub const WINDOW_VIOLATION: Self = Self("amqp:session:window-violation");
    pub const HANDLE_IN_USE: Self = Self("amqp:session:handle-in-use");
    pub const UNATTACHED_HANDLE: Self = Self("amqp:session:unattached-handle");
    pub const TRANSFER_LIMIT_EXCEEDED: Self = Self("amqp:link:transfer-limit-exceeded");
    pub const MESSAGE_SIZE_EXCEEDED: Self = Self("amqp:link:message-size-exceeded");
    pub const UNKNOWN_TRANSACTION: Self = Self("amqp:transaction:unknown-id");
    pub const ROLLBACK: Self = Self("amqp:transaction:rollback");

    pub fn because(self, description: impl Into<String>) -> Failure {
        Failure { condition: self, description: description.into() }
    }
}

impl Failure {
    /// Says what an `error` of another broker holds.
    pub fn describe(error: Value) -> String {
        let text = |field: Value| Name::from(field.as_text().unwrap_or_default());
        error.fields().map_or_else(
            |_| String::new(),
            |[condition, description]| format!("{} {}", text(condition), text(description)),
        )
    }
}

impl From<Malformed> for Failure {
    fn from(error: Malformed) -> Self {
        Condition::DECODE_ERROR.because(error.to_string())
    }
}

impl From<Fault> for Failure {
    fn from(Fault { cause, text }: Fault) -> Self {
        let condition = match cause {
            Cause::NoRoute | Cause::NotFound => Condition::NOT_FOUND,
            Cause::ConnectionForced => Condition::CONNECTION_FORCED,
            Cause::AccessRefused => Condition::UNAUTHORIZED_ACCESS,
            Cause::ResourceLocked => Condition::RESOURCE_LOCKED,
            Cause::PreconditionFailed => Condition::PRECONDITION_FAILED,
            Cause::FrameError | Cause::SyntaxError => Condition::DECODE_ERROR,
            Cause::CommandInvalid | Cause::ChannelError | Cause::UnexpectedFrame => Condition::ILLEGAL_STATE,
            Cause::ResourceError => Condition::RESOURCE_LIMIT_EXCEEDED,
            Cause::NotAllowed => Condition::NOT_ALLOWED,
            Cause::NotImplemented => Condition::NOT_IMPLEMENTED,
            Cause::InternalError => Condition::INTERNAL_ERROR,
        };
        condition.because(text)
    }
}

impl Writer<'_> {
    pub fn failure(&mut self, Failure { condition, description }: &Failure) -> &mut Self {
        let description = &description[..description.floor_char_boundary(DESCRIPTION_BYTES_MAX)];
        self.describe(Descriptor::Error).list(|fields| _ = fields.symbol(condition.0).string(description))
    }
}
