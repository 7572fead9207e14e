//! The codecs of the client protocols: bytes to frames and back. They do no I/O.

pub mod amqp091;
pub mod amqp10;
#[cfg(any(feature = "mqtt", test, fuzzing))]
pub mod mqtt;
#[cfg(any(feature = "stomp", test, fuzzing))]
pub mod stomp;
pub mod stream;
