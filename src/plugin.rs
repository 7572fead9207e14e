//! Extending the broker with actors of one's own.
//!
//! A [`Plugin`] lists its [`Hooks`], each an `async` method that is given a batch. It can also run services, and use the
//! broker, through its [`Context`].
//!
//! ```
//! use lockstep::plugin::{Context, Hooks, Plugin, Publish, Result};
//!
//! struct NoBlanks;
//!
//! impl Plugin for NoBlanks {
//!     const NAME: &str = "no-blanks";
//!     type Config = ();
//!
//!     fn hooks(hooks: &mut Hooks<Self>, _: &()) {
//!         hooks.intercept(Self::check);
//!     }
//!
//!     async fn start(_: Context, _: ()) -> Result<Self> {
//!         Ok(Self)
//!     }
//! }
//!
//! impl NoBlanks {
//!     async fn check(&mut self, batch: &mut [Publish]) -> Result {
//!         batch.iter_mut().filter(|publish| publish.body().is_empty()).for_each(|publish| publish.refuse("it is blank"));
//!         Ok(())
//!     }
//! }
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result {
//! let broker = lockstep::Broker::builder().plugin::<NoBlanks>(()).start().await?;
//! let confirm = broker.channel().await?.publish("", "jobs", "").await?;
//! assert!(matches!(confirm.await, Err(lockstep::Error::Forbidden(_))));
//! # Ok(())
//! # }
//! ```

pub use lockstep_actors::plugin::{
    Access, Binding, Context, Event, EventKind, ExchangeBinding, ExchangeInfo, Governed, Hook, Hooks, Lease, Login,
    Objection, Parameter, Permission, Plugin, Publish, Report, Resource, Result, Route,
};

#[cfg(feature = "cli")]
pub use crate::links::Links;
