//! What one of the broker's own users may do in a virtual host.

use crate::shared::hooks::{Need, Permission, Resource};
use lockstep_protocol::log::{Pattern, TopicGrant};
use lockstep_protocol::machine::{Metadata, User};
use lockstep_protocol::message::Message;
use lockstep_protocol::{Cause, Fault, Name};
use std::collections::BTreeMap;
use std::sync::Arc;

pub(crate) struct Rights {
    user: Arc<User>,
    user_name: Name,
    virtual_host: Name,
    /// The user's topic permissions, by exchange.
    topics: BTreeMap<Name, Arc<TopicGrant>>,
}

impl Rights {
    /// Returns the user's rights in the virtual host, or why there are none.
    pub fn of(metadata: &Metadata, name: &Name, virtual_host: &Name) -> Result<Self, String> {
        let user = metadata.users.get(name).ok_or_else(|| format!("user '{name}' is deleted"))?;
        if !user.grants.contains_key(virtual_host) {
            return Err(format!("access to vhost '{virtual_host}' refused for user '{name}'"));
        }
        let topics = user.topic_grants.iter().filter(|((host, _), _)| host == virtual_host);
        let topics = topics.map(|((_, exchange), grant)| (exchange.clone(), grant.clone()));
        Ok(Self {
            topics: topics.collect(),
            user: user.clone(),
            user_name: name.clone(),
            virtual_host: virtual_host.clone(),
        })
    }

    pub fn may_impersonate(&self) -> bool {
        self.user.account.has_tag("impersonator")
    }

    pub fn may_administer(&self) -> bool {
        self.user.account.has_tag("administrator")
    }

    /// Whether every publish is allowed, which is the usual case and needs no check of each.
    pub fn may_publish_anything(&self) -> bool {
        self.topics.is_empty() && matches!(self.pattern(Permission::Write).text(), ".*" | "^.*" | "^.*$")
    }

    /// `cleared` is an exchange to which a publish has just been allowed.
    pub fn check_publish(&self, message: &Message, cleared: Option<&[u8]>) -> Result<(), Fault> {
        let has_good_key =
            |grant: &Arc<TopicGrant>| !message.has_copies() && allows(&grant.keys[0], message.routing_key);
        if cleared == Some(message.exchange)
            && self.topics.get(exchange_name(message.exchange)).is_none_or(has_good_key)
        {
            return Ok(());
        }
        Need::of_publish(message).try_for_each(|need| self.check(&need))
    }

    pub fn check(&self, need: &Need) -> Result<(), Fault> {
        let (name, keys) = match &need.resource {
            Resource::VirtualHost => return Ok(()),
            Resource::Queue(name) => (name.as_bytes(), None),
            Resource::Exchange(name) => {
                let name = exchange_name(name.as_bytes());
                (name, self.topics.get(name).map(|grant| &grant.keys))
            }
        };
        let keys = match (need.permission, keys) {
            (Permission::Write, Some([keys, _])) | (Permission::Read, Some([_, keys])) => Some(keys),
            _ => None,
        };
        let is_key_allowed = keys.is_none_or(|keys| match &need.routing_key {
            Some(key) => allows(keys, key.as_bytes()),
            // A message that is passed on from elsewhere could have any routing key.
            None => keys.text() == ".*",
        });
        if allows(self.pattern(need.permission), name) && is_key_allowed {
            return Ok(());
        }
        Err(Cause::AccessRefused.because(need.refusal(&self.user_name.to_text(), &self.virtual_host.to_text())))
    }

    fn pattern(&self, permission: Permission) -> &Pattern {
        let grant = &self.user.grants[&self.virtual_host];
        match permission {
            Permission::Configure => &grant.configure,
            Permission::Write => &grant.write,
            Permission::Read => &grant.read,
        }
    }
}

fn exchange_name(name: &[u8]) -> &[u8] {
    if name.is_empty() { b"amq.default" } else { name }
}

fn allows(pattern: &Pattern, name: &[u8]) -> bool {
    match pattern.text() {
        ".*" => true,
        "" => name.is_empty(),
        _ => pattern.matches(name),
    }
}
