//! What the nodes say of single settlements and refusals, which no client is told. The judge excuses only what is here.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::net::SocketAddr;
use tracing::{Event, field::Field};

pub const TARGET: &str = lockstep_actors::OUTCOMES;

/// A client's address, and a delivery tag of its one channel.
pub type Tag = (SocketAddr, u64);
/// An epoch, and a number in it.
type Delivery = (String, u64);

#[derive(Default)]
pub struct Traces {
    settled: BTreeMap<Tag, Delivery>,
    stale: BTreeSet<Delivery>,
    refused_ids: BTreeSet<String>,
}

thread_local!(static TRACES: RefCell<Traces> = RefCell::default());

impl Traces {
    /// `None` if the settlement never reached its channel.
    pub fn was_stale(&self, tag: Tag) -> Option<bool> {
        self.settled.get(&tag).map(|delivery| self.stale.contains(delivery))
    }

    pub fn was_nacked(&self, message_id: &str) -> bool {
        self.refused_ids.contains(message_id)
    }
}

pub fn take() -> Traces {
    TRACES.take()
}

pub fn record(event: &Event) {
    let mut fields = BTreeMap::new();
    event.record(&mut |field: &Field, value: &dyn Debug| drop(fields.insert(field.name(), format!("{value:?}"))));
    let delivery = |number| (fields["epoch"].clone(), number);
    let number = |name| fields[name].parse::<u64>().unwrap();
    TRACES.with_borrow_mut(|traces| match (&*fields["message"], fields.get("client")) {
        ("settled", Some(client)) => {
            drop(traces.settled.insert((client.parse().unwrap(), number("tag")), delivery(number("number"))))
        }
        ("stale", _) => traces.stale.extend((number("first")..number("end")).map(delivery)),
        ("refused", _) => drop(traces.refused_ids.insert(fields["message_id"].clone())),
        _ => {}
    });
}
