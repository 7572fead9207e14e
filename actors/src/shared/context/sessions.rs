//! The node's open handles.

use parking_lot::Mutex;
use std::collections::BTreeMap;

/// By each session's address, what sends on the requests that it has gathered.
#[derive(Default)]
pub(crate) struct Sessions(Mutex<BTreeMap<usize, Box<dyn Fn() + Send>>>);

impl Sessions {
    pub fn add(&self, address: usize, flush: impl Fn() + Send + 'static) {
        self.0.lock().insert(address, Box::new(flush));
    }

    pub fn remove(&self, address: usize) {
        self.0.lock().remove(&address);
    }

    pub fn flush_all(&self) {
        self.0.lock().values().for_each(|flush| flush());
    }
}
