//! The frames of STOMP 1.0 to 1.2, RabbitMQ's destinations, and converting between frames and stored messages.

mod destination;
mod frame;
mod message;

pub use destination::*;
pub use frame::*;
pub use message::*;
