//! The AMQP 0-9-1 codec. Frames, tables and properties are read in place, and properties stay as they were sent.

mod frame;
mod method;
mod properties;
mod table;

pub use frame::*;
pub use method::{Method, MethodId, PublishMethod};
pub use properties::{Properties, Property};
pub use table::{Table, TableRef, Value};

use crate::{Code, Fault, archive::Malformed};

impl From<Malformed> for Fault {
    fn from(error: Malformed) -> Self {
        Code::FrameError.because(error.to_string())
    }
}
