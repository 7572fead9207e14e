//! Routes for permissions and topic permissions.

use super::call::{Call, Host, done, saved};
use super::{Problem, Reply};
use crate::input::Object;
use lockstep_protocol::log::{Grant, MetadataCommand, Pattern, TopicGrant};
use lockstep_protocol::{Name, machine::Metadata};
use serde_json::{Value, json};

pub(super) async fn list(call: Call) -> Reply {
    call.list(named(&call, all(&call.metadata)).await?)
}

pub(super) async fn list_topics(call: Call) -> Reply {
    match named(&call, all_topics(&call.metadata)).await? {
        rows if rows.is_empty() && call.part("user").and(call.part("vhost")).is_some() => {
            Err(Problem::missing("the user has no topic permissions there"))
        }
        rows => call.list(rows),
    }
}

/// Says what the caller may do in each virtual host: with the queue or exchange in the path, or else with any.
///
/// Only an internal user's patterns are known here. Any other may try everything, and a plugin may still refuse.
pub(super) async fn own(call: Call) -> Reply {
    let user = call.caller.internal_name().and_then(|name| call.metadata.users.get(name));
    let describe = |host: Host| {
        let allows = |pattern: fn(&Grant) -> &Pattern, name: Option<Name>| {
            let pattern =
                user.map(|user| user.grants.get(&host.name).map(pattern).filter(|it| !["", "^$"].contains(&it.text())));
            pattern.is_none_or(|pattern| pattern.is_some_and(|pattern| name.is_none_or(|name| pattern.matches(&name))))
        };
        let name = || call.part("name").map(Name::from_text);
        json!({
            "name": host.name.to_text(), "configure": allows(|it| &it.configure, name()), "write": allows(|it| &it.write, name()),
            "read": allows(|it| &it.read, name()), "write_default": allows(|it| &it.write, Some("amq.default".into())),
        })
    };
    call.list(call.hosts().await?.into_iter().map(describe))
}

pub(super) async fn get(call: Call) -> Reply {
    call.one(find(&call).await?)
}

pub(super) async fn put(call: Call, body: Object) -> Reply {
    let command = parse(&body, &call.metadata, call.name("user"), call.name("vhost"))?;
    call.register(&[command]).await.and(saved(find(&call).await.is_ok()))
}

pub(super) async fn put_topic(call: Call, body: Object) -> Reply {
    let command = parse_topic(&body, &call.metadata, call.name("user"), call.name("vhost"))?;
    let existed = call.user()?.topic_grants.contains_key(&(call.name("vhost"), body.name("exchange")?));
    call.register(&[command]).await.and(saved(existed))
}

pub(super) async fn delete(call: Call) -> Reply {
    find(&call).await?;
    let (user, virtual_host) = (call.name("user"), call.name("vhost"));
    call.register(&[MetadataCommand::Grant { user, virtual_host, grant: None }]).await.and(done())
}

pub(super) async fn delete_topics(call: Call) -> Reply {
    let (user, keys) = (call.name("user"), call.user()?.topic_grants.keys());
    let keys = keys.filter(|(host, it)| call.matches("vhost", host) && call.matches("exchange", it));
    let delete = |(virtual_host, exchange)| MetadataCommand::TopicGrant {
        user: user.clone(),
        virtual_host,
        exchange,
        grant: None,
    };
    match Vec::from_iter(keys.cloned().map(delete)) {
        commands if commands.is_empty() => Err(Problem::missing("there is no such topic permission")),
        commands => call.register(&commands).await.and(done()),
    }
}

pub(super) fn parse(fields: &Object, metadata: &Metadata, user: Name, virtual_host: Name) -> Reply<MetadataCommand> {
    check_holders(metadata, &user, &virtual_host)?;
    let pattern = |key| checked(key, fields.require::<String>(key)?.as_str().into());
    let grant = Some(Grant { configure: pattern("configure")?, write: pattern("write")?, read: pattern("read")? });
    Ok(MetadataCommand::Grant { user, virtual_host, grant })
}

pub(super) fn parse_topic(fields: &Object, metadata: &Metadata, user: Name, host: Name) -> Reply<MetadataCommand> {
    check_holders(metadata, &user, &host)?;
    let (write, read): (String, String) = (fields.require("write")?, fields.require("read")?);
    let filled = |key, template| checked(key, Pattern::filled(template, &user.to_text(), &host.to_text()));
    let grant = Some(TopicGrant { keys: [filled("write", &write)?, filled("read", &read)?], write, read });
    Ok(MetadataCommand::TopicGrant { user, virtual_host: host, exchange: fields.name("exchange")?, grant })
}

pub(super) fn all(metadata: &Metadata) -> impl Iterator<Item = Value> + Send {
    metadata.users.iter().flat_map(|(name, user)| {
        user.grants.iter().map(|(host, Grant { configure, write, read })| {
            let (user, vhost) = (name.to_text(), host.to_text());
            json!({ "user": user, "vhost": vhost, "configure": configure.text(), "write": write.text(), "read": read.text() })
        })
    })
}

pub(super) fn all_topics(metadata: &Metadata) -> impl Iterator<Item = Value> + Send {
    metadata.users.iter().flat_map(|(name, user)| {
        user.topic_grants.iter().map(|((host, exchange), grant)| {
            let TopicGrant { write, read, .. } = &**grant;
            let (user, vhost) = (name.to_text(), host.to_text());
            json!({ "user": user, "vhost": vhost, "exchange": exchange.to_text(), "write": write, "read": read })
        })
    })
}

/// Keeps the rows of the user and the virtual host in the path, which have to exist.
async fn named(call: &Call, rows: impl Iterator<Item = Value>) -> Reply<Vec<Value>> {
    call.hosts().await?;
    call.part("user").map(|_| call.user()).transpose()?;
    let matches = |row: &Value| ["user", "vhost"].iter().all(|key| call.part(key).is_none_or(|name| row[key] == name));
    Ok(rows.filter(matches).collect())
}

async fn find(call: &Call) -> Reply<Value> {
    named(call, all(&call.metadata)).await?.pop().ok_or_else(|| Problem::missing("the user has no permissions there"))
}

fn check_holders(metadata: &Metadata, user: &Name, virtual_host: &Name) -> Reply<()> {
    match (metadata.users.contains_key(user), metadata.virtual_hosts.contains_key(virtual_host)) {
        (true, true) => Ok(()),
        (false, _) => Err(Problem::invalid(format!("no user '{user}'"))),
        (_, false) => Err(Problem::invalid(format!("no vhost '{virtual_host}'"))),
    }
}

fn checked(key: &str, pattern: Pattern) -> Reply<Pattern> {
    pattern.check().map_err(|cause| Problem::invalid(format!("'{key}' is not a usable pattern: {cause}")))?;
    Ok(pattern)
}
