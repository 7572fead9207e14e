//! The queue actor, which reads ahead of a consumer that has fallen behind the cache.
//!
//! It makes one read at a time, so the consumers of one queue find each other's blocks in the cache.

use crate::runtime::{Address, Behaviour, Platform, spawn};
use crate::shared::replica::{Load, Loaded, Replica};
use lockstep_protocol::message::Span;
use lockstep_storage::{Bodies, Result};
use ractor::ActorCell;
use std::sync::Arc;

/// Reading ahead stops once it has come to this much.
const READ_AHEAD_BYTES: usize = 2 << 20;

struct Queue(Arc<dyn Platform>);

pub(super) fn start(parent: &ActorCell, platform: Arc<dyn Platform>) -> Address<Load> {
    spawn(Some(parent), |_| Queue(platform))
}

impl Behaviour for Queue {
    type Message = Load;

    async fn handle(&mut self, Load { replica, spans, asker, .. }: Load) {
        let source = replica.clone();
        match self.0.blocking(move || read_ahead(&source, spans)).await {
            Ok(loaded) => drop(asker.send(loaded)),
            Err(error) => replica.fail(error),
        }
    }
}

fn read_ahead(replica: &Replica, spans: Vec<Span>) -> Result<Loaded> {
    let (mut loaded, mut bytes) = (Loaded::new(), 0);
    for span in spans {
        let bodies = replica.load_bodies(span)?;
        bytes += bodies.as_ref().map_or(0, Bodies::weight);
        loaded.insert(span, bodies);
        if bytes >= READ_AHEAD_BYTES {
            break;
        }
    }
    Ok(loaded)
}
