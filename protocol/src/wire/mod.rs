//! The codecs of the client protocols: bytes to frames and back. They keep no state and do no I/O.

pub mod amqp091;
pub mod amqp10;

pub mod stream;
