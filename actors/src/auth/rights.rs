//! What a user may do in a virtual host: what it has been granted, or what the scopes of its back end say.

use crate::shared::hooks::{Need, Permission, Resource};
use lockstep_protocol::log::{Pattern, TopicGrant};
use lockstep_protocol::machine::{Metadata, User};
use lockstep_protocol::message::{EVENT_EXCHANGE, Message};
use lockstep_protocol::peer::{Authority, Right, Scope};
use lockstep_protocol::topic::{is_level, key_of};
use lockstep_protocol::{Cause, Fault, Name};
use std::collections::BTreeMap;
use std::sync::Arc;

pub(crate) struct Rights {
    user_name: Name,
    virtual_host: Name,
    tags: Vec<String>,
    rules: Rules,
}

enum Rules {
    /// An internal user, with its topic permissions by exchange.
    Granted(Arc<User>, BTreeMap<Name, Arc<TopicGrant>>),
    /// The patterns of each scope for names and for routing keys.
    Scoped(Vec<(Permission, Pattern, Option<Pattern>)>),
    /// The hook runner asks the back end about each access.
    Asked,
}

impl Rights {
    /// Returns the user's rights, or `None` if only plugins restrict the user. Fails if it may not enter the virtual host.
    pub fn of(
        metadata: &Metadata,
        name: &Name,
        authority: &Authority,
        virtual_host: &Name,
    ) -> Result<Option<Self>, String> {
        let (tags, rules) = match authority {
            Authority::Plugins => return Ok(None),
            Authority::Internal => {
                let user = metadata.users.get(name).ok_or_else(|| format!("user '{name}' is deleted"))?;
                let topics = user.topic_grants.iter().filter(|((host, _), _)| host == virtual_host);
                let topics = topics.map(|((_, exchange), grant)| (exchange.clone(), grant.clone()));
                (
                    &user.account.tags,
                    user.grants.contains_key(virtual_host).then(|| Rules::Granted(user.clone(), topics.collect())),
                )
            }
            Authority::Backend(external) => (
                &external.tags,
                external.scopes.as_ref().map_or(Some(Rules::Asked), |all| scoped(all, name, virtual_host)),
            ),
        };
        let rules = rules.ok_or_else(|| format!("access to vhost '{virtual_host}' refused for user '{name}'"))?;
        Ok(Some(Self { user_name: name.clone(), virtual_host: virtual_host.clone(), tags: tags.clone(), rules }))
    }

    /// Fills in `{client_id}` in the patterns for routing keys. An id that could stand for other topics matches none.
    pub fn of_client(mut self, id: &Name) -> Self {
        let key = is_level(id).then(|| Name::from(&key_of(id)[..]).to_text());
        match &mut self.rules {
            Rules::Granted(_, topics) => {
                for grant in topics.values_mut().filter(|grant| grant.keys.iter().any(Pattern::names_client)) {
                    Arc::make_mut(grant).keys.iter_mut().for_each(|keys| keys.fill_client(key.as_deref()));
                }
            }
            Rules::Scoped(scopes) => {
                scopes
                    .iter_mut()
                    .filter_map(|(.., keys)| keys.as_mut())
                    .for_each(|keys| keys.fill_client(key.as_deref()));
            }
            Rules::Asked => {}
        }
        self
    }

    pub fn may_impersonate(&self) -> bool {
        self.has_tag("impersonator")
    }

    pub fn may_administer(&self) -> bool {
        self.has_tag("administrator")
    }

    fn has_tag(&self, wanted: &str) -> bool {
        self.tags.iter().any(|tag| tag == wanted)
    }

    /// Whether every publish is allowed, which is the usual case and needs no check of each.
    pub fn may_publish_anything(&self) -> bool {
        let is_all = |pattern: &Pattern| matches!(pattern.text(), ".*" | "^.*" | "^.*$");
        match &self.rules {
            Rules::Granted(user, topics) => topics.is_empty() && is_all(&user.grants[&self.virtual_host].write),
            Rules::Scoped(scopes) => {
                let writes = || scopes.iter().filter(|(permission, ..)| *permission == Permission::Write);
                writes().any(|(_, name, keys)| is_all(name) && keys.as_ref().is_some_and(is_all))
                    || writes().any(|(_, name, _)| is_all(name)) && writes().all(|(.., keys)| keys.is_none())
            }
            Rules::Asked => true,
        }
    }

    /// `cleared` is an exchange to which a publish has just been allowed.
    pub fn check_publish(&self, message: &Message, cleared: Option<&[u8]>) -> Result<(), Fault> {
        let has_good_key =
            |grant: &Arc<TopicGrant>| !message.has_copies() && allows(&grant.keys[0], message.routing_key);
        if let Rules::Granted(_, topics) = &self.rules
            && cleared == Some(message.exchange)
            && topics.get(exchange_name(message.exchange)).is_none_or(has_good_key)
        {
            return Ok(());
        }
        Need::of_publish(message).try_for_each(|need| self.check(&need))
    }

    pub fn check(&self, need: &Need) -> Result<(), Fault> {
        let refusal = || need.refusal(&self.user_name.to_text(), &self.virtual_host.to_text());
        let (name, has_keys) = match &need.resource {
            Resource::VirtualHost => return Ok(()),
            // Events tell of other users and, in the default virtual host, of the whole cluster.
            Resource::Exchange(name)
                if name == EVENT_EXCHANGE && !self.may_administer() && !self.has_tag("monitoring") =>
            {
                return Err(Cause::AccessRefused.because(format!("{}: it needs the tag 'monitoring'", refusal())));
            }
            Resource::Queue(name) => (name.as_bytes(), false),
            Resource::Exchange(name) => (exchange_name(name.as_bytes()), need.permission != Permission::Configure),
        };
        let allows_key = |keys: &Pattern| match &need.routing_key {
            Some(key) => allows(keys, key.as_bytes()),
            // A message that is passed on from elsewhere could have any routing key.
            None => keys.text() == ".*",
        };
        let is_allowed = match &self.rules {
            Rules::Granted(user, topics) => {
                let grant = &user.grants[&self.virtual_host];
                let (names, place) = match need.permission {
                    Permission::Configure => (&grant.configure, 0),
                    Permission::Write => (&grant.write, 0),
                    Permission::Read => (&grant.read, 1),
                };
                allows(names, name)
                    && topics.get(name).filter(|_| has_keys).is_none_or(|it| allows_key(&it.keys[place]))
            }
            Rules::Scoped(scopes) => {
                let matching = scopes
                    .iter()
                    .filter(|(permission, names, _)| *permission == need.permission && allows(names, name));
                // Once any scope of an exchange names keys, a key has to be among them.
                let mut keys = matching.clone().filter_map(|(.., keys)| keys.as_ref()).peekable();
                let is_limited = has_keys && name != DEFAULT_EXCHANGE && keys.peek().is_some();
                if is_limited { keys.any(allows_key) } else { matching.count() > 0 }
            }
            Rules::Asked => true,
        };
        if is_allowed { Ok(()) } else { Err(Cause::AccessRefused.because(refusal())) }
    }
}

/// Returns the scopes that concern the virtual host, if there are any.
fn scoped(scopes: &[Scope], user: &Name, virtual_host: &Name) -> Option<Rules> {
    let filled = |template: &String| Pattern::filled(template, &user.to_text(), &virtual_host.to_text());
    let rules = scopes.iter().filter(|scope| allows(&scope.virtual_host, virtual_host)).map(|scope| {
        let permission = match scope.right {
            Right::Configure => Permission::Configure,
            Right::Write => Permission::Write,
            Right::Read => Permission::Read,
        };
        (permission, filled(&scope.name), scope.routing_key.as_ref().map(filled))
    });
    Some(Vec::from_iter(rules)).filter(|rules| !rules.is_empty()).map(Rules::Scoped)
}

const DEFAULT_EXCHANGE: &[u8] = b"amq.default";

fn exchange_name(name: &[u8]) -> &[u8] {
    if name.is_empty() { DEFAULT_EXCHANGE } else { name }
}

fn allows(pattern: &Pattern, name: &[u8]) -> bool {
    match pattern.text() {
        ".*" => true,
        "" => name.is_empty(),
        _ => pattern.matches(name),
    }
}
