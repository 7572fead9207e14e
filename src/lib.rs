//! Lockstep is a replicated message broker that RabbitMQ's clients can use unchanged. This library runs one inside an
//! application, alone or as a member of a cluster.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let broker = lockstep::Broker::builder().start().await?;
//! let channel = broker.channel().await?;
//! channel.declare_queue("jobs").await?;
//! channel.publish("", "jobs", "hello").await?.await?;
//!
//! let job = channel.consume("jobs").await?.next().await.unwrap()?;
//! assert_eq!(job.body(), "hello");
//! job.ack();
//! broker.shutdown().await;
//! # Ok(())
//! # }
//! ```
//!
//! The feature `cli`, which is on by default, adds the `lockstep` binary and its HTTP server.
#![warn(missing_docs)]

mod broker;
mod builder;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "cli")]
mod http;
mod listen;

pub use broker::Broker;
pub use builder::{Builder, StartError};
pub use bytes::Bytes;
pub use futures_core::Stream;
pub use lockstep_actors::handles::{
    Channel, Confirm, Consumer, Delivery, Error, Exchange, Message, Queue, QueueStats, Subscribe, Subscription,
    Transaction, Value,
};
pub use ractor;
