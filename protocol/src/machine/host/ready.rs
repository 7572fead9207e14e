//! The messages that wait in a queue, in order.

use crate::log::MessageRef;
use rkyv::{Archive, Deserialize, Serialize};
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

/// A checkpoint shares the chunks, so a change copies at most this many messages.
const CHUNK_LEN: usize = 1024;

/// A message outside the plain line: held by a channel, or back from one.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug)]
pub(super) struct Item {
    pub message: MessageRef,
    /// Its place in the queue, which it keeps for life.
    pub place: u64,
    pub returns: u32,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default)]
pub(super) struct Ready {
    /// By place. All of them come before the fresh ones.
    returned: BTreeMap<u64, Item>,
    fresh: VecDeque<Arc<VecDeque<MessageRef>>>,
    /// The place of the first fresh message.
    front: u64,
    len: u64,
}

impl Ready {
    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn push(&mut self, message: MessageRef) {
        self.len += 1;
        match self.fresh.back_mut() {
            Some(chunk) if chunk.len() < CHUNK_LEN => Arc::make_mut(chunk).push_back(message),
            _ => self.fresh.push_back(Arc::new([message].into())),
        }
    }

    pub fn put_back(&mut self, item: Item) {
        self.len += 1;
        self.returned.insert(item.place, item);
    }

    pub fn pop(&mut self) -> Option<Item> {
        let item = self.returned.pop_first().map(|(_, item)| item).or_else(|| self.pop_fresh())?;
        self.len -= 1;
        Some(item)
    }

    fn pop_fresh(&mut self) -> Option<Item> {
        let chunk = Arc::make_mut(self.fresh.front_mut()?);
        let message = chunk.pop_front()?;
        if chunk.is_empty() {
            self.fresh.pop_front();
        }
        self.front += 1;
        Some(Item { message, place: self.front - 1, returns: 0 })
    }

    /// Gives the number of messages removed.
    pub fn clear(&mut self) -> u64 {
        std::mem::replace(self, Self { front: self.front, ..Self::default() }).len
    }

    pub fn retain(&mut self, mut keep: impl FnMut(MessageRef) -> bool) {
        self.returned.retain(|_, item| keep(item.message));
        self.fresh.retain_mut(|chunk| {
            Arc::make_mut(chunk).retain(|message| keep(*message));
            !chunk.is_empty()
        });
        self.len = self.messages().count() as u64;
    }

    pub fn messages(&self) -> impl Iterator<Item = MessageRef> {
        let returned = self.returned.values().map(|item| item.message);
        returned.chain(self.fresh.iter().flat_map(|chunk| chunk.iter().copied()))
    }
}
