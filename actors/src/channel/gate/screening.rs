//! Asking the plugins that authorise, and then those that intercept.

use super::Gate;
use super::items::{Content, Item, Refusal};
use crate::channel::Role;
use crate::plugins::{Access, Need, Publish};
use lockstep_protocol::Name;
use std::collections::BTreeMap;

impl Gate {
    pub(super) async fn authorize(&self, items: &mut [Item]) {
        for port in
            self.client.context.plugins.ports.authorizers.iter().filter(|_| self.client.login.role == Role::User)
        {
            // A run of publishes mostly needs one and the same access, which is asked for once.
            let (mut known, mut accesses, mut asked) = (BTreeMap::new(), Vec::new(), Vec::new());
            for (place, item) in items.iter().enumerate().filter(|(_, item)| item.refusal.is_none()) {
                let of_command =
                    if let Content::Command(it) = &item.content { Need::of_command(it) } else { Vec::new() };
                for need in item.message().iter().flat_map(Need::of_publish).chain(of_command) {
                    let access = known.entry(need).or_insert_with_key(|need| {
                        accesses.push(Access::new(self.principal.clone(), need.clone()));
                        accesses.len() - 1
                    });
                    asked.push((place, *access));
                }
            }
            let refusals = port.call_all(accesses).await.map(|answer| match answer {
                Ok(access) => access.denial().map(Refusal::Denied),
                Err(error) => Some(Refusal::Unanswered(error.to_string())),
            });
            let refusals: Vec<_> = refusals.collect();
            for (place, access) in asked {
                refusals[access].iter().for_each(|refusal| items[place].refuse(refusal.clone()));
            }
        }
    }

    pub(super) async fn intercept(&self, items: &mut [Item]) {
        let ports = &self.client.context.plugins.ports;
        for port in ports.interceptors.iter().filter(|_| self.client.login.role != Role::Plugin) {
            let publishes = items.iter().filter_map(|item| self.publish_of(item)).collect();
            let asked = items.iter_mut().filter(|item| item.stored().is_some());
            for (item, answer) in asked.zip(port.call_all(publishes).await) {
                let changed = answer.map_err(|error| Refusal::Unanswered(error.to_string())).and_then(|publish| {
                    refusal_of(&publish, port.plugin())?;
                    let is_invalid =
                        |error| format!("the plugin '{}' made the message invalid: {error}", port.plugin());
                    publish.into_stored(&self.client).map_err(is_invalid).map_err(Refusal::Refused)
                });
                match (changed, &mut item.content) {
                    (Ok(changed), Content::Publish { stored, .. }) => *stored = changed,
                    (changed, _) => changed.err().into_iter().for_each(|refusal| item.refuse(refusal)),
                }
            }
        }
    }

    pub(super) fn publish_of(&self, item: &Item) -> Option<Publish> {
        Some(Publish::new(self.principal.clone(), item.stored()?.clone()))
    }
}

pub(super) fn refusal_of(publish: &Publish, plugin: &str) -> Result<(), Refusal> {
    let cause = |reason: &str| format!("the plugin '{plugin}' refused the message: {}", Name::from(reason));
    publish.refusal.as_deref().map_or(Ok(()), |reason| Err(Refusal::Refused(cause(reason))))
}
