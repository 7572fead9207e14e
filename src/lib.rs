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
//! A [`plugin`] extends the broker. The feature `cli`, which is on by default, adds the `lockstep` binary with its HTTP
//! server, and `Cli` to make such a binary with one's own plugins. It includes all other features.
#![warn(missing_docs)]

#[cfg(feature = "cli")]
mod auth;
#[cfg(feature = "cli")]
mod backup;
mod broker;
mod builder;
#[cfg(feature = "cli")]
mod cli;
#[cfg(feature = "cli")]
mod client;
#[cfg(feature = "cli")]
mod clock;
#[cfg(feature = "cli")]
mod http;
#[cfg(feature = "cli")]
mod input;
#[cfg(feature = "cli")]
mod json;
#[cfg(feature = "cli")]
mod links;
mod listen;
#[cfg(any(feature = "mqtt", feature = "stomp", feature = "web-amqp"))]
mod listeners;
#[cfg(feature = "cli")]
mod migration;
#[cfg(feature = "cli")]
mod perf;
pub mod plugin;
#[cfg(feature = "cli")]
mod progress;
mod start_error;
#[cfg(feature = "tls")]
mod text;
#[cfg(feature = "tls")]
mod tls;

pub use broker::Broker;
pub use builder::Builder;
pub use bytes::Bytes;
#[cfg(feature = "cli")]
pub use cli::Cli;
pub use futures_core::Stream;
pub use lockstep_actors::handles::{
    Channel, Confirm, Consumer, Delivery, Error, Exchange, Message, Offset, Queue, QueueStats, Subscribe, Subscription,
    Transaction, Value,
};
pub use ractor;
pub use start_error::StartError;
#[cfg(feature = "tls")]
pub use tls::Tls;
