//! Routes for queues.

use super::call::{Call, Host, blocking, done, saved_but};
use super::history::Scope;
use super::json::joined;
use super::listing::Row;
use super::offsets::{self, Readers};
use super::replicas::describe;
use super::statistics::{self, Kind, Windows};
use super::{Problem, Reply, clients, json};
use crate::clock::wall_millis;
use crate::input::{Flag, Object};
use lockstep_protocol::Name;
use lockstep_protocol::channel::Request;
use lockstep_protocol::log::QueueDefinition;
use lockstep_protocol::machine::{QueueInfo, Subject, VirtualHost};
use lockstep_protocol::message::Table;
use serde_json::{Value, json};
use std::borrow::Cow;

#[derive(Default, serde::Deserialize)]
#[serde(default)]
struct QueueKeys {
    durable: Flag,
    auto_delete: Flag,
    arguments: Object,
}

/// What the queues of one virtual host have in common.
struct HostInfo<'a> {
    call: &'a Call,
    scope: Scope,
    readers: Readers,
    fields: Value,
}

struct Listed<'a> {
    host_info: &'a HostInfo<'a>,
    state: &'a VirtualHost,
    name: &'a Name,
}

pub(super) async fn list(call: Call) -> Reply {
    let states = call.states(Subject::Queues).await?;
    blocking(move || {
        let hosts: Vec<_> = states.iter().map(|(host, state)| (HostInfo::new(&call, host), state)).collect();
        call.list(
            hosts
                .iter()
                .flat_map(|(host_info, state)| state.queue_names().map(move |name| Listed { host_info, state, name })),
        )
    })
    .await
}

pub(super) async fn get(call: Call) -> Reply {
    let host = call.host().await?;
    let (host_info, name) = (HostInfo::new(&call, &host), call.name("name"));
    let state = &call.api.state(host.group, Subject::TheseQueues(vec![name.clone()])).await?;
    let info = host_info.readers.added_to(state.queue_info(&name).ok_or_else(|| missing(&name))?);
    let names = state.stream_named(&name).map_or(json!({}), |view| offsets::describe_names(&info, view.stream));
    let mut queue = joined(Listed { host_info: &host_info, state, name: &name }.describe(), names);
    let is_wanted = call.query.get("columns").is_none_or(|columns| columns.contains("consumer_details"));
    queue["consumer_details"] = match info.consumers > 0 && is_wanted {
        true => clients::consumers_in(&call, &[host], Some(&call.name("name"))).await?.into(),
        false => json!([]),
    };
    let mut consumers = queue["consumer_details"].as_array().into_iter().flatten();
    let active = consumers.find(|consumer| consumer["activity_status"] == "single_active");
    queue["single_active_consumer_tag"] = active.map(|consumer| consumer["consumer_tag"].clone()).into();
    call.one(queue)
}

pub(super) async fn put(call: Call, body: Object) -> Reply {
    let (host, definition) = (call.host().await?, parse(&body)?);
    let existed = find(&call, &host).await.is_ok();
    let idle = idle_arguments(&call, &definition.arguments, QueueDefinition::known_arguments)?;
    call.perform(host, Request::declare_queue(call.name("name"), definition)).await.and(saved_but(existed, idle))
}

/// Returns a line for each argument that nothing reads. With `strict=true` in the query, one is refused instead.
pub(super) fn idle_arguments<I: Iterator<Item = &'static str>>(
    call: &Call,
    arguments: &Table,
    known: impl Fn() -> I,
) -> Reply<Vec<String>> {
    let unknown =
        arguments.view().iter().map(|(key, _)| Name::from(key).to_string()).filter(|key| known().all(|it| it != key));
    let lines = Vec::from_iter(unknown.filter_map(|key| {
        let nearest =
            crate::text::closest(&key.to_lowercase(), known()).filter(|it| strsim::damerau_levenshtein(it, &key) <= 3);
        let advice = nearest.map(|nearest| format!("; did you mean '{nearest}'?"));
        // Applications keep remarks of their own among the arguments.
        (advice.is_some() || call.flag("strict"))
            .then(|| format!("the argument '{key}' has no effect{}", advice.unwrap_or_default()))
    }));
    match lines.first().filter(|_| call.flag("strict")) {
        Some(line) => Err(Problem::invalid(format!("'arguments': {line}"))),
        None => Ok(lines),
    }
}

pub(super) async fn delete(call: Call) -> Reply {
    let (host, if_unused, if_empty) = (call.host().await?, call.flag("if-unused"), call.flag("if-empty"));
    find(&call, &host).await?;
    call.perform(host, Request::DeleteQueue { name: call.name("name"), if_unused, if_empty }).await.and(done())
}

pub(super) async fn purge(call: Call) -> Reply {
    call.perform(call.host().await?, Request::Purge(call.name("name"))).await.and(done())
}

/// Returns the queue that the path names.
pub(super) async fn find(call: &Call, host: &Host) -> Reply<QueueInfo> {
    let name = call.name("name");
    let state = call.api.state(host.group, Subject::TheseQueues(vec![name.clone()])).await?;
    state.queue_info(&name).ok_or_else(|| missing(&name))
}

pub(super) fn parse(fields: &Object) -> Reply<QueueDefinition> {
    let QueueKeys { durable: Flag(durable), auto_delete: Flag(auto_delete), arguments } = fields.read()?;
    Ok(QueueDefinition { durable, exclusive: false, auto_delete, arguments: arguments.into_settings("arguments")? })
}

/// Returns the queue as a definitions file has it.
pub(super) fn declared(name: &Name, definition: &QueueDefinition) -> Value {
    json!({
        "name": name.to_text(),
        "durable": definition.durable,
        "auto_delete": definition.auto_delete,
        "arguments": json::of_arguments(definition.arguments.view()),
    })
}

fn missing(name: &Name) -> Problem {
    Problem::missing(format!("no queue '{name}'"))
}

impl<'a> HostInfo<'a> {
    fn new(call: &'a Call, host: &Host) -> Self {
        let operator = &call.api.operator;
        let statuses = call.statuses(host.group);
        let latest = || statuses.iter().filter_map(|(_, status)| *status).max_by_key(|status| status.term).cloned();
        let leader = operator.status(host.group).or_else(latest).and_then(|status| status.leader);
        let online =
            statuses.iter().filter(|(_, status)| status.is_some_and(|it| it.is_serving)).map(|(node, _)| *node);
        let fields = json!({
            "vhost": host.name.to_text(),
            "state": if leader.is_some() { "running" } else { "minority" },
            "node": leader.as_ref().unwrap_or(&operator.settings().name),
            "leader": leader,
            "members": Value::from_iter(statuses.iter().map(|(node, _)| *node)),
            "online": Value::from_iter(online),
        });
        Self { call, scope: Scope::Host(host.group), readers: Readers::of(&call.nodes, host.group), fields }
    }
}

impl Listed<'_> {
    fn info(&self) -> QueueInfo {
        self.host_info.readers.added_to(self.state.queue_info(self.name).expect("the name is from this state"))
    }

    /// For how many milliseconds the oldest ready message has waited.
    fn oldest_age(&self, info: &QueueInfo) -> Option<u64> {
        Some(wall_millis().saturating_sub(self.state.time_of_entry(info.oldest_entry?)?))
    }

    fn describe_with(&self, windows: &Windows) -> Value {
        let info = self.info();
        let [by_operator, by_user] = self.state.topology().policies_of_queue(self.name, &info.definition);
        let mut effective = by_user.map_or(json!({}), |(_, policy)| json::of_arguments(policy.definition.view()));
        let limits = by_operator.map(|(_, policy)| json::of_arguments(policy.definition.view())).unwrap_or_default();
        for (key, limit) in limits.as_object().into_iter().flatten() {
            if effective[key].as_u64().is_none_or(|own| limit.as_u64().is_some_and(|limit| limit < own)) {
                effective[key] = limit.clone();
            }
        }
        let (HostInfo { call, scope, readers, fields }, is_quorum) =
            (self.host_info, info.definition.kind() == b"quorum");
        let figures = statistics::of_queue(info.counters, info.totals());
        let statistics = call.api.rates.statistics((*scope, info.id.0), &figures, windows);
        let counted = json!({
            "type": Name::from(info.definition.kind()).to_text(),
            "exclusive": info.definition.exclusive,
            "owner_node": info.owner.map(|node| call.api.operator.name_of(node)),
            "policy": by_user.map(|(name, _)| name.to_text()),
            "operator_policy": by_operator.map(|(name, _)| name.to_text()),
            "effective_policy_definition": effective,
            "consumers": info.consumers,
            "mirror": info.copied_by.as_ref().map(Name::to_text),
            "delivery_limit": info.delivery_limit.map(Value::from).or(is_quorum.then(|| "unlimited".into())),
            "messages_delayed": info.delayed,
            "groups": info.groups,
            "deduplication": { "ids": info.ids.remembered, "duplicates": info.ids.duplicates, "evicted": info.ids.evicted },
            "messages_dlx": info.undelivered,
            "messages_awaiting_room": info.overdue,
            "fates": Value::from_iter(info.fates.iter().map(|(fate, count)| {
                let (fate, reason) = fate.words();
                json!({ "fate": fate, "reason": reason, "count": count })
            })),
            "message_bytes_ready": info.ready_bytes,
            "oldest_message_age": self.oldest_age(&info),
            "message_stats": statistics.describe(Kind::Messages),
        });
        let parts = [counted, statistics.describe(Kind::Lengths), offsets::describe(&info, readers), fields.clone()];
        parts.into_iter().fold(declared(self.name, &info.definition), joined)
    }
}

impl Row for Listed<'_> {
    fn name(&self) -> Cow<'_, str> {
        self.name.to_text().into()
    }

    fn describe(&self) -> Value {
        self.describe_with(&self.host_info.call.windows)
    }

    fn aliases(&self) -> Vec<String> {
        Vec::new()
    }

    /// Reads the usual columns directly, since describing 100,000 queues would take seconds.
    fn sort_key(&self, column: &str) -> Value {
        match column {
            "name" => self.name().into(),
            "vhost" => self.host_info.fields["vhost"].clone(),
            "messages" => self.info().messages().into(),
            "messages_ready" => self.info().ready.into(),
            "messages_unacknowledged" => self.info().unacked.into(),
            "consumers" => self.info().consumers.into(),
            "messages_delayed" => self.info().delayed.into(),
            "messages_dlx" => self.info().undelivered.into(),
            "oldest_message_age" => self.oldest_age(&self.info()).into(),
            "type" => Name::from(self.info().definition.kind()).to_text().into(),
            _ if let Some(figure) = column.strip_suffix("_details.rate") => {
                let (info, HostInfo { call, scope, .. }) = (self.info(), self.host_info);
                let figures = statistics::of_queue(info.counters, info.totals());
                let statistics = call.api.rates.statistics((*scope, info.id.0), &figures, &Windows::default());
                statistics.rate(figure.trim_start_matches("message_stats.")).into()
            }
            _ => self.describe_with(&Windows::default()).sort_key(column),
        }
    }
}

pub(super) async fn replicas(call: Call) -> Reply {
    let host = call.host().await?;
    find(&call, &host).await?;
    call.one(describe(&call, host.group))
}
