//! Federation's parameters, and the links that follow from them and the policies.

use super::keys::{self, Checked, Number, PaceKeys, Prefetch, invalid, one_of};
use super::plan::{Id, Intake, Job, Kind, Named, Pace, Plan, Queue, Rewrite, Source, Target, Trail, name_at_source};
use super::{UPSTREAM, UPSTREAM_SET};
use crate::client::Uri;
use crate::input::{Flag, Short, keys_of};
use lockstep_actors::handles::table_of;
use lockstep_actors::plugin::{Governed, Parameter, Resource};
use lockstep_protocol::Name;
use lockstep_protocol::limits::TTL_MILLIS_MAX;
use lockstep_protocol::log::Pattern;
use lockstep_protocol::message::Table;
use serde_json::{Map, Value};
use std::sync::Arc;

const SET_MEMBERS_MAX: usize = 256;

/// The limit on `max-hops`. Each hop adds to a header, which has to fit in a frame.
const HOPS_MAX: u64 = 100;

/// RabbitMQ's keys that mean nothing here.
const IGNORED_KEYS: [&str; 4] = ["consumer-tag", "ha-policy", "bind-nowait", "channel-use-mode"];

#[derive(Default, serde::Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct UpstreamKeys {
    exchange: Short,
    queue: Short,
    expires: Option<Number<1, TTL_MILLIS_MAX>>,
    message_ttl: Option<Number<0, TTL_MILLIS_MAX>>,
    queue_type: Option<String>,
    max_hops: Option<Number<1, HOPS_MAX>>,
    trust_user_id: Flag,
    resource_cleanup_mode: Option<String>,
    prefetch_count: Prefetch,
}

struct Upstream<'a> {
    parameter: &'a Parameter,
    uris: Vec<Uri>,
    exchange: Option<Name>,
    queue: Option<Name>,
    /// The arguments of the upstream queue that holds an exchange's messages for the link.
    arguments: Table,
    hops_max: u64,
    trusts_user_id: bool,
    leaves_queue: bool,
    pace: Pace,
}

pub(super) fn check_upstream(parameter: &Parameter) -> Checked<()> {
    upstream(parameter, Map::new()).map(drop)
}

pub(super) fn check_set(parameter: &Parameter) -> Checked<()> {
    let mut example = parameter.clone();
    example.json = r#"{"uri":"amqp://"}"#.into();
    members(parameter)?.into_iter().try_for_each(|(_, overrides)| upstream(&example, overrides).map(drop))
}

/// Returns the name of each upstream in a set, with the keys that the set overrides.
fn members(set: &Parameter) -> Checked<Vec<(String, Map<String, Value>)>> {
    let member = |mut fields: Map<String, Value>| match fields.remove("upstream") {
        // The link acts with the rights of the user who set the upstream.
        _ if fields.contains_key("uri") => invalid("a set cannot give an upstream another 'uri'"),
        Some(Value::String(name)) => Ok((name, fields)),
        _ => invalid("each member of a set needs an 'upstream'"),
    };
    match serde_json::from_str::<Vec<Map<String, Value>>>(&set.json) {
        Ok(members) if members.len() <= SET_MEMBERS_MAX => members.into_iter().map(member).collect(),
        _ => invalid(format!("the value has to be a list of up to {SET_MEMBERS_MAX} objects")),
    }
}

fn upstream(parameter: &Parameter, overrides: Map<String, Value>) -> Checked<Upstream<'_>> {
    let mut object = keys::object_of(parameter)?;
    object.0.extend(overrides);
    keys::refuse_unknown(&object, &[&["uri"], keys_of::<UpstreamKeys>(), keys_of::<PaceKeys>()], &IGNORED_KEYS)?;
    let given: UpstreamKeys = object.read()?;
    let mut arguments = Table::default().with_string("x-internal-purpose", "federation");
    if let Some(Number(millis)) = given.expires {
        arguments = arguments.with_integer("x-expires", millis as i64);
    }
    if let Some(Number(millis)) = given.message_ttl {
        arguments = arguments.with_integer("x-message-ttl", millis as i64);
    }
    let queue_type = one_of("queue-type", given.queue_type, &["classic", "quorum"])?;
    let cleanup_mode = one_of("resource-cleanup-mode", given.resource_cleanup_mode, &["default", "never"])?;
    Ok(Upstream {
        parameter,
        pace: keys::pace(&object, given.prefetch_count)?,
        uris: keys::uris(&object, "uri", parameter)?,
        exchange: given.exchange.non_empty(),
        queue: given.queue.non_empty(),
        arguments: arguments.with_string("x-queue-type", queue_type.unwrap_or("classic")),
        hops_max: given.max_hops.map_or(1, |hops| hops.0),
        trusts_user_id: given.trust_user_id.0,
        leaves_queue: cleanup_mode == Some("never"),
    })
}

pub(super) fn jobs(parameters: &[Parameter], governed: &[Governed], cluster_id: &str) -> Vec<Job> {
    let mut jobs = Vec::new();
    for subjects in by_policy(governed) {
        for upstream in chosen(parameters, &subjects[0]).into_iter().filter_map(|(_, upstream)| upstream) {
            jobs.extend(subjects.iter().filter_map(|subject| upstream.job(subject, cluster_id)));
        }
    }
    jobs
}

pub(super) fn named(parameters: &[Parameter], governed: &[Governed]) -> Named {
    let mut named = Named::new();
    for subjects in by_policy(governed) {
        for (parameter, _) in chosen(parameters, &subjects[0]) {
            named.extend(subjects.iter().filter_map(|subject| match &subject.resource {
                Resource::Exchange(name) => Some((parameter.name.clone(), Some(Name::from_text(name)))),
                _ => None,
            }));
        }
    }
    named
}

/// Neighbouring queues and exchanges mostly share a policy.
fn by_policy(governed: &[Governed]) -> impl Iterator<Item = &[Governed]> {
    governed.chunk_by(|left, right| left.policy == right.policy)
}

/// Returns the parameters that the subject's policy names, each with its upstream if that can run.
fn chosen<'a>(parameters: &'a [Parameter], subject: &Governed) -> Vec<(&'a Parameter, Option<Upstream<'a>>)> {
    let policy = table_of(subject.policy.clone()).unwrap_or_default();
    let all = |component: &'a str| parameters.iter().filter(move |parameter| parameter.component == component);
    let text = |key| policy.get(key).and_then(|value| value.as_string()).map(|text| Name::from(text).to_text());
    let (one, set, pattern) = (text(UPSTREAM), text(UPSTREAM_SET), text("federation-upstream-pattern"));
    let pattern = pattern.as_deref().map(Pattern::from);
    let is_named = |name: &str| {
        one.as_deref() == Some(name)
            || set.as_deref() == Some("all")
            || pattern.iter().any(|it| it.matches(name.as_bytes()))
    };
    let named = all(UPSTREAM).filter(|it| is_named(&it.name)).map(|it| (it, upstream(it, Map::new()).ok()));
    let in_set = all(UPSTREAM_SET).filter(|it| Some(&it.name) == set.as_ref()).flat_map(|set| {
        members(set).into_iter().flatten().filter_map(move |(name, overrides)| {
            let parameter = all(UPSTREAM).find(|it| it.name == name)?;
            // Without this check, one user could point another's login at whatever that login can read.
            let may_override = overrides.is_empty() || set.is_privileged || set.author == parameter.author;
            Some((parameter, upstream(parameter, overrides).ok().filter(|_| may_override)))
        })
    });
    named.chain(in_set).collect()
}

impl Upstream<'_> {
    fn job(&self, subject: &Governed, cluster_id: &str) -> Option<Job> {
        let table = |fields: &Vec<_>| {
            let warn = |error: &_| tracing::warn!("federation leaves out part of {:?}: {error}", subject.resource);
            table_of(fields.clone()).inspect_err(warn).ok()
        };
        let arguments = table(&subject.arguments)?;
        let (kind, names, source, target) = match &subject.resource {
            Resource::Exchange(name) => {
                let (own, exchange) = (Name::from_text(name), self.exchange.clone().unwrap_or(Name::from_text(name)));
                let what = format!("federation: {exchange}");
                let link = format!("{name}:{}", self.parameter.name);
                let name = name_at_source(&what, cluster_id, &self.parameter.virtual_host, &link);
                let intake = Intake::Federated {
                    exchange: exchange.clone(),
                    kind: subject.kind.as_str().into(),
                    is_durable: subject.is_durable,
                    arguments,
                    hops_max: self.hops_max,
                    outlives_link: self.leaves_queue,
                };
                let queue = Queue { name, arguments: Some(self.arguments.clone()) };
                let source = Source { intake: Some(intake), ..Source::of(queue) };
                // An unroutable message was asked for by a binding that has since been removed.
                let target = Target::Exchange { exchange: Some(own.clone()), key: None, drops_unroutable: true };
                (Kind::FederatedExchange, (own, exchange), source, target)
            }
            // Federating a link's own queue would only pull messages that are on their way to another cluster.
            Resource::Queue(_) if arguments.get("x-internal-purpose").is_some() => return None,
            Resource::Queue(name) => {
                let (own, name) = (Name::from_text(name), self.queue.clone().unwrap_or(Name::from_text(name)));
                // The upstream's own consumers come first, and the link does not count as demand there.
                let consumer_arguments =
                    Table::default().with_integer("x-priority", -1).with_string("x-purpose", "federation");
                let queue = Queue { name: name.clone(), arguments: Some(arguments) };
                let source = Source { consumer_arguments, ..Source::of(queue) };
                (Kind::FederatedQueue, (own.clone(), name), source, Target::Queue(Queue { name: own, arguments: None }))
            }
            _ => return None,
        };
        let trail = Trail::Federation { hops_max: (kind == Kind::FederatedExchange).then_some(self.hops_max) };
        let plan = Plan {
            id: Id { subject: Some(names), ..Id::of(kind, self.parameter) },
            parameter: self.parameter.clone(),
            source_uris: self.uris.clone(),
            destination_uris: vec![Uri::here()],
            pace: self.pace,
            rewrite: Rewrite { trail: Some(trail), trusts_user_id: self.trusts_user_id, ..Rewrite::default() },
            source,
            target,
        };
        let bindings = subject.bindings.iter().filter_map(|(key, it)| Some((Name::from_text(key), table(it)?)));
        Some(Job { plan: plan.into(), bindings: Arc::new(bindings.collect()) })
    }
}
