//! Sending the direct replies that the hooks have let pass.

use super::HookRunner;
use super::items::{Content, Item};
use crate::channel::direct::is_reply;
use crate::shared::mailboxes::ToChannel;
use bytes::Bytes;

impl HookRunner {
    /// A transaction's replies go back to the channel, which sends them when it hears of the commit.
    pub(super) fn send_replies(&mut self, mut items: &mut [Item]) {
        while let Some(item) = items.split_off_first_mut() {
            let Content::Transaction(count) = item.content else {
                take_reply(item).into_iter().for_each(|stored| self.client.send_reply(stored));
                continue;
            };
            self.transactions += 1;
            let replies = Vec::from_iter(items.split_off_mut(..count).into_iter().flatten().filter_map(take_reply));
            if !replies.is_empty() {
                self.channel.send(ToChannel::HoldReplies(self.transactions, replies));
            }
        }
    }
}

fn take_reply(item: &mut Item) -> Option<Bytes> {
    let has_copies = item.message().filter(is_reply)?.has_copies();
    let stored = item.stored().cloned();
    match &mut item.content {
        Content::Publish { mandatory, .. } if has_copies => *mandatory = false,
        content => *content = Content::Replied,
    }
    stored
}
