//! The AMQP 1.0 codec. Values are read in place, so that a message can be passed on byte for byte.

mod address;
mod amendment;
mod arrival;
mod departure;
mod failure;
mod frame;
pub mod management;
mod performative;
mod sections;
mod value;
mod writer;

pub use address::{Address, NodeKind};
pub use amendment::{annotated, put_changed, without_user};
pub use arrival::{Arrival, CONTAINER_HEADER, TIMELESS, expiry_time, put_field, ttl_until};
pub use departure::{plain_body, put_departure};
pub use failure::{Condition, Failure};
pub use frame::*;
pub use performative::*;
pub use sections::Sections;
pub use value::Value;
pub use writer::Writer;

/// The priority of a message that gives none. Clients leave it out, so 0 would put it below every lower one.
pub const DEFAULT_PRIORITY: u8 = 4;

macro_rules! descriptors {
    ($($name:ident = $code:literal $symbol:literal,)*) => {
        /// The described types of the specification.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Descriptor {
            $($name = $code,)*
        }

        impl Descriptor {
            #[inline]
            fn of_code(code: u64) -> Option<Self> {
                match code {
                    $($code => Some(Self::$name),)*
                    _ => None,
                }
            }

            fn of_symbol(symbol: &[u8]) -> Option<Self> {
                [$(Self::$name,)*].into_iter().find(|descriptor| descriptor.symbol().as_bytes() == symbol)
            }

            pub fn symbol(self) -> &'static str {
                match self {
                    $(Self::$name => concat!("amqp:", $symbol),)*
                }
            }
        }
    };
}

descriptors! {
    Open = 0x10 "open:list",
    Begin = 0x11 "begin:list",
    Attach = 0x12 "attach:list",
    Flow = 0x13 "flow:list",
    Transfer = 0x14 "transfer:list",
    Disposition = 0x15 "disposition:list",
    Detach = 0x16 "detach:list",
    End = 0x17 "end:list",
    Close = 0x18 "close:list",
    Error = 0x1d "error:list",
    Received = 0x23 "received:list",
    Accepted = 0x24 "accepted:list",
    Rejected = 0x25 "rejected:list",
    Released = 0x26 "released:list",
    Modified = 0x27 "modified:list",
    Source = 0x28 "source:list",
    Target = 0x29 "target:list",
    Coordinator = 0x30 "coordinator:list",
    Declare = 0x31 "declare:list",
    Discharge = 0x32 "discharge:list",
    Declared = 0x33 "declared:list",
    TransactionalState = 0x34 "transactional-state:list",
    SaslMechanisms = 0x40 "sasl-mechanisms:list",
    SaslInit = 0x41 "sasl-init:list",
    SaslChallenge = 0x42 "sasl-challenge:list",
    SaslResponse = 0x43 "sasl-response:list",
    SaslOutcome = 0x44 "sasl-outcome:list",
    Header = 0x70 "header:list",
    DeliveryAnnotations = 0x71 "delivery-annotations:map",
    MessageAnnotations = 0x72 "message-annotations:map",
    Properties = 0x73 "properties:list",
    ApplicationProperties = 0x74 "application-properties:map",
    Data = 0x75 "data:binary",
    Sequence = 0x76 "amqp-sequence:list",
    Value = 0x77 "amqp-value:*",
    Footer = 0x78 "footer:map",
}

/// The `type` that RabbitMQ gives a message whose body is left in this protocol's encoding.
const ENCODED_BODY: &[u8] = b"amqp-1.0";

/// Each type that both protocols have: its field type in 0-9-1, and its code here at its full width.
const NUMBERS: [(u8, u8); 9] = {
    use value::code::*;
    [
        (b'B', UBYTE),
        (b'b', BYTE),
        (b'u', USHORT),
        (b's', SHORT),
        (b'i', UINT),
        (b'I', INT),
        (b'l', LONG),
        (b'f', FLOAT),
        (b'd', DOUBLE),
    ]
};

#[cfg(test)]
mod tests;
