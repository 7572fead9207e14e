//! Asks the plugins that authorise and then those that intercept, and sends the direct replies that they let pass.

use super::HookRunner;
use super::items::{Content, Item, Refusal, append_in};
use crate::auth;
use crate::channel::direct::is_reply;
use crate::channel::{Client, Role};
use crate::shared::hooks::{Access, BATCH_MAX, Need, Publish, Resource};
use crate::shared::mailboxes::ToChannel;
use bytes::Bytes;
use lockstep_protocol::machine::Machine;
use std::collections::BTreeMap;

impl HookRunner {
    /// Asks the user's authentication back end, if it is one that decides on each access.
    pub(super) async fn ask_backend(&self, mut rest: &mut [Item]) {
        let Client { context, login, replica, .. } = &*self.client;
        // After one failure the rest is refused unasked, since each try might wait for a timeout.
        let mut failure = None;
        while login.authority.asks_backend() && !rest.is_empty() {
            let (count, accesses, asked) = self.next_accesses(rest);
            let (resources, mut answers) =
                (Vec::from_iter(accesses.iter().map(|it| it.resource().clone())), Vec::new());
            let find_topics = move |machine: &Machine| Vec::from_iter(resources.iter().map(|it| is_topic(machine, it)));
            let topics = if accesses.is_empty() { None } else { replica.inspect(find_topics).await };
            for (place, access) in accesses.into_iter().enumerate() {
                let is_topic = topics.as_ref().is_none_or(|topics| topics[place]);
                let answer = match failure.clone() {
                    None => auth::ask_about(context, &login.authority, access, is_topic).await,
                    Some(failure) => Err(failure),
                };
                failure = answer.as_ref().err().cloned();
                answers.push(
                    answer.map_or_else(|it| Some(Refusal::Unanswered(it.to_string())), |it| it.map(Refusal::Denied)),
                );
            }
            let items = rest.split_off_mut(..count).unwrap_or_default();
            for (place, access) in asked {
                answers[access].iter().for_each(|refusal| items[place].refuse(refusal.clone()));
            }
        }
    }

    pub(super) async fn authorize(&self, items: &mut [Item]) {
        let Client { context, login, .. } = &*self.client;
        for hook_queue in context.plugins.hooks.authorizers.iter().filter(|_| login.role.is_user()) {
            let (mut rest, mut failure) = (&mut *items, None);
            while !rest.is_empty() {
                let (count, accesses, asked) = self.next_accesses(rest);
                let (items, later) = rest.split_at_mut(count);
                rest = later;
                let answers = match failure {
                    None => hook_queue.call_all(accesses).await.map(|access| access.map(|it| it.denial())).collect(),
                    Some(error) => vec![Err(error); accesses.len()],
                };
                failure = answers.iter().find_map(|answer| answer.as_ref().err().copied());
                for (place, access) in asked {
                    match &answers[access] {
                        Ok(None) => {}
                        Ok(Some(denial)) => items[place].refuse(Refusal::Denied(denial.clone())),
                        Err(error) => items[place].refuse(Refusal::Unanswered(error.to_string())),
                    }
                }
            }
        }
    }

    /// Takes items until their accesses fill a batch. Returns their count, the accesses, and which item needs which.
    fn next_accesses(&self, items: &[Item]) -> (usize, Vec<Access>, Vec<(usize, usize)>) {
        // A run of publishes mostly needs one and the same access, which is asked for once.
        let (mut known, mut accesses, mut asked) = (BTreeMap::new(), Vec::new(), Vec::new());
        for (place, item) in items.iter().enumerate().filter(|(_, item)| item.refusal.is_none()) {
            if accesses.len() >= BATCH_MAX {
                return (place, accesses, asked);
            }
            let of_command = match &item.content {
                Content::Command(command) => Need::of_command(command),
                Content::Append(record) => vec![Need::to_append(append_in(record).stream)],
                _ => Vec::new(),
            };
            for need in item.message().iter().flat_map(Need::of_publish).chain(of_command) {
                let access = known.entry(need).or_insert_with_key(|need| {
                    accesses.push(Access::new(self.principal.clone(), need.clone()));
                    accesses.len() - 1
                });
                asked.push((place, *access));
            }
        }
        (items.len(), accesses, asked)
    }

    pub(super) async fn intercept(&self, items: &mut [Item]) {
        let hooks = &self.client.context.plugins.hooks;
        for hook_queue in hooks.interceptors.iter().filter(|_| self.client.login.role != Role::Plugin) {
            let publishes = items.iter().filter_map(|item| self.publish_of(item)).collect();
            let asked = items.iter_mut().filter(|item| item.stored().is_some());
            for (item, answer) in asked.zip(hook_queue.call_all(publishes).await) {
                match (self.verdict_on(answer, hook_queue.plugin()), &mut item.content) {
                    (Ok(changed), Content::Publish { stored, .. }) => *stored = changed,
                    (changed, _) => changed.err().into_iter().for_each(|refusal| item.refuse(refusal)),
                }
            }
            self.intercept_appends(hook_queue, items).await;
        }
    }

    /// Returns the message as a plugin has left it.
    pub(super) fn verdict_on(&self, answer: Result<Publish, impl ToString>, plugin: &str) -> Result<Bytes, Refusal> {
        let publish = answer.map_err(|error| Refusal::Unanswered(error.to_string()))?;
        publish.verdict(plugin).map_err(Refusal::Refused)?;
        let is_invalid = |error| Refusal::Refused(format!("the plugin '{plugin}' made the message invalid: {error}"));
        publish.into_stored(self.client.context.settings.message_bytes_max).map_err(is_invalid)
    }

    pub(super) fn publish_of(&self, item: &Item) -> Option<Publish> {
        Some(Publish::new(self.principal.clone(), item.stored()?.clone()))
    }

    /// Sends the direct replies. Those of a transaction go back to the channel, which sends them after the commit.
    pub(super) fn send_replies(&mut self, mut items: &mut [Item]) {
        while let Some(item) = items.split_off_first_mut() {
            let Content::Transaction(count) = item.content else {
                if let Some(stored) = take_reply(item) {
                    self.client.send_reply(stored);
                }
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

/// Whether the resource is a topic exchange, or one that has yet to be declared and so may be.
fn is_topic(machine: &Machine, resource: &Resource) -> bool {
    let Resource::Exchange(name) = resource else { return false };
    let definition = machine.host().and_then(|host| host.topology().exchange_definition(name.as_bytes()));
    !name.is_empty() && definition.is_none_or(|it| *it.kind == *b"topic")
}
