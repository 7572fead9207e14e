//! Has plugins choose the queues of messages whose routes may pass exchanges of their types.

use super::HookRunner;
use super::items::{Content, Item, Refusal};
use crate::shared::plugin_router::Unrouted;
use lockstep_protocol::Name;
use std::collections::BTreeSet;

impl HookRunner {
    pub(super) async fn route(&mut self, items: &mut [Item]) {
        let (client, context) = (&self.client, &self.client.context);
        let named = items.iter().filter_map(Item::message).map(|it| it.exchange).filter(|name| !name.is_empty());
        let names = BTreeSet::from_iter(named.take_while(|_| !context.plugins.hooks.exchange_types.is_empty()));
        if names.is_empty() {
            return;
        }
        self.router.look_up(&client.replica, names.iter().copied().map(Name::from)).await;
        // Another node may have confirmed a declaration or a binding that has yet to be applied here.
        if std::mem::take(&mut self.is_behind)
            || !context.is_alone() && !names.iter().all(|it| self.router.is_plain(it))
        {
            client.replica.caught_up(client.order()).await;
            self.router.look_up(&client.replica, names.iter().copied().map(Name::from)).await;
        }
        let is_concerned = |item: &&mut Item| item.message().is_some_and(|it| self.router.concerns(it.exchange));
        let concerned = Vec::from_iter(items.iter_mut().filter(is_concerned));
        if concerned.is_empty() {
            return;
        }
        let messages = concerned.iter().filter_map(|item| item.stored().cloned()).collect();
        let draw = (context.id, u64::from_be_bytes(context.platform.random()));
        let routes = self.router.route((&context.plugins, &client.replica, &self.principal), draw, messages).await;
        for (item, route) in concerned.into_iter().zip(routes) {
            match (route, &mut item.content) {
                (Ok(chosen), Content::Publish { queues, .. }) => *queues = Some(chosen),
                (Err(Unrouted::Refused(cause)), _) => item.refuse(Refusal::Refused(cause)),
                (Err(Unrouted::Unanswered(cause)), _) => item.refuse(Refusal::Unanswered(cause)),
                // The machine refuses the message, and names the plugin's exchange.
                _ => {}
            }
        }
    }
}
