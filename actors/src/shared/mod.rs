//! What the actors share: the node's context, each replica's handle, the mailboxes, and the plugins' hook queues.
//!
//! Nothing in here starts an actor or knows of a protocol, so every other folder may use it.

pub(crate) mod auth_backend;
pub(crate) mod content;
pub(crate) mod context;
pub(crate) mod credentials;
pub(crate) mod hooks;
pub(crate) mod mailboxes;
pub(crate) mod meters;
pub(crate) mod plugin_router;
pub(crate) mod replica;
pub(crate) mod settings;
