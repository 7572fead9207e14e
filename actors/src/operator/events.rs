//! Makes an operator's changes, and words each as the event that RabbitMQ has for it. No event holds a secret.

use super::Operator;
use crate::shared::context::ACTING_USER;
use lockstep_protocol::log::{Counted, Definition, Holder, MetadataCommand, ParameterKey, PolicyKind};
use lockstep_protocol::machine::Metadata;
use lockstep_protocol::message::{Table, Value};
use lockstep_protocol::{GroupId, Name};

impl Operator {
    /// Like [`Self::register`], for a change that this user has asked for.
    pub async fn register_as(&self, user: &Name, commands: &[MetadataCommand]) {
        let before = self.metadata().await;
        self.register(commands).await;
        let publish = |virtual_host: &[u8], key: &str, headers: Table| {
            let add = |all: Table| headers.view().iter().fold(all, |all, (name, value)| all.with(name, value));
            self.0.publish_event(virtual_host, key, |all| add(all.with_string(ACTING_USER, &**user)));
        };
        commands.iter().for_each(|command| describe(command, &before, publish));
    }

    /// Like [`Self::define`], for definitions that this user has asked for.
    pub async fn define_as(&self, user: &Name, group: GroupId, definitions: &[Definition]) {
        self.define(group, definitions).await;
        let virtual_host = self.metadata().await.name_of(group).cloned().unwrap_or_default();
        for definition in definitions {
            let Definition::Policy { kind, name, policy } = definition else { continue };
            let prefix = if *kind == PolicyKind::User { "policy" } else { "operator.policy" };
            let key = format!("{prefix}.{}", if policy.is_some() { "set" } else { "cleared" });
            self.0.publish_event(&virtual_host, &key, |headers| {
                let headers = headers.with_string("name", &**name).with_string(ACTING_USER, &**user);
                let Some(policy) = policy else { return headers };
                let headers =
                    headers.with_string("pattern", policy.pattern.text()).with_integer("priority", policy.priority);
                headers.with("definition", policy.definition.as_value())
            });
        }
    }
}

/// Calls `publish` with the virtual host, the routing key and the headers of each of the command's events.
fn describe(command: &MetadataCommand, before: &Metadata, publish: impl Fn(&[u8], &str, Table)) {
    let with = |key, name: &Name| Table::default().with_string(key, &**name);
    let tagged = |headers: Table, tags: &[String]| {
        headers.with_array("tags", tags.iter().map(|it| Value::string(it.as_bytes())))
    };
    match command {
        MetadataCommand::VirtualHost { name, settings: None } => publish(b"", "vhost.deleted", with("name", name)),
        MetadataCommand::VirtualHost { name, settings: Some(settings) } => {
            let key = if before.virtual_hosts.contains_key(name) { "vhost.updated" } else { "vhost.created" };
            publish(
                b"",
                key,
                tagged(with("name", name), &settings.tags).with_string("description", &settings.description),
            );
        }
        MetadataCommand::User { name, account: None } => publish(b"", "user.deleted", with("name", name)),
        MetadataCommand::User { name, account: Some(account) } => {
            let old = before.users.get(name).map(|user| &user.account);
            match old.map(|old| old.password == account.password) {
                None => publish(b"", "user.created", with("name", name)),
                Some(false) if account.password.is_none() => publish(b"", "user.password.cleared", with("name", name)),
                Some(false) => publish(b"", "user.password.changed", with("name", name)),
                Some(true) => {}
            }
            if old.is_none_or(|old| old.tags != account.tags) {
                publish(b"", "user.tags.set", tagged(with("name", name), &account.tags));
            }
        }
        MetadataCommand::Grant { user, virtual_host, grant: None } => {
            publish(virtual_host, "permission.deleted", with("user", user));
        }
        MetadataCommand::Grant { user, virtual_host, grant: Some(it) } => {
            let headers = with("user", user).with_string("configure", it.configure.text());
            let headers = headers.with_string("write", it.write.text()).with_string("read", it.read.text());
            publish(virtual_host, "permission.created", headers);
        }
        MetadataCommand::TopicGrant { user, virtual_host, exchange, grant } => {
            let headers = with("user", user).with_string("exchange", &**exchange);
            let Some(it) = grant else { return publish(virtual_host, "topic.permission.deleted", headers) };
            let headers = headers.with_string("write", &it.write).with_string("read", &it.read);
            publish(virtual_host, "topic.permission.created", headers);
        }
        MetadataCommand::Limit { limit, value } => {
            let (virtual_host, holder, headers) = match &limit.holder {
                Holder::User(name) => (&[][..], "user", with("name", name)),
                Holder::VirtualHost(name) => (&**name, "vhost", with("name", &"limits".into())),
            };
            let Some(value) = value else { return publish(virtual_host, &format!("{holder}.limits.cleared"), headers) };
            let name = match limit.counted {
                Counted::Connections => "max-connections",
                Counted::Channels => "max-channels",
                Counted::Queues => "max-queues",
            };
            publish(virtual_host, &format!("{holder}.limits.set"), headers.with_integer(name, *value as i64));
        }
        MetadataCommand::Parameter { key: ParameterKey::OfHost { virtual_host, component, name }, setting } => {
            let key = if setting.is_some() { "parameter.set" } else { "parameter.cleared" };
            publish(virtual_host, key, with("name", name).with_string("component", &**component));
        }
        _ => {}
    }
}
