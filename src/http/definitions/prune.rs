//! Deleting what a definitions file does not have. Nothing goes that holds a message, or that a client is using.

use super::changes::{Identity, Items, Mentions, describe, section_of};
use crate::http::call::{Call, Host};
use crate::http::json::joined;
use crate::http::offsets::Readers;
use crate::http::problem::committed;
use crate::http::{Problem, Reply, bindings, limits, parameters};
use crate::input::{Object, Short};
use lockstep_protocol::Name;
use lockstep_protocol::channel::Request;
use lockstep_protocol::log::{Binding, Definition, Destination, Holder, MetadataCommand, ParameterKey, PolicyKind};
use lockstep_protocol::machine::{Subject, VirtualHost};
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};

const AHEAD: &str = "delayed messages or dead letters may yet go through it";

/// What is to go, and what has to stay with it.
pub(super) struct Pruning<'a> {
    call: &'a Call,
    states: &'a BTreeMap<Name, VirtualHost>,
    /// The surplus queues and exchanges that stay, by virtual host, kind and name.
    kept: BTreeSet<(Name, &'static str, Name)>,
    /// By virtual host, the queues and exchanges that messages which stay may yet go through.
    ahead: BTreeMap<Name, BTreeSet<Destination>>,
    /// The policies that decide what becomes of the messages in what stays, by virtual host, section and name.
    governing: BTreeSet<(Name, &'static str, Name)>,
    /// By virtual host, the streams' readers and the bindings that have arguments.
    readers: BTreeMap<Name, Readers>,
    bindings: BTreeMap<Name, BTreeMap<String, Vec<Binding>>>,
}

impl<'a> Pruning<'a> {
    pub fn new(call: &'a Call, states: &'a BTreeMap<Name, VirtualHost>) -> Self {
        let readers = |host: &Name| Some((host.clone(), Readers::of(&call.nodes, call.metadata.group_of(host)?)));
        let bindings = states.iter().map(|(host, state)| (host.clone(), bindings::by_json(state))).collect();
        let (kept, ahead, governing) = Default::default();
        Self { call, states, kept, ahead, governing, readers: states.keys().filter_map(readers).collect(), bindings }
    }

    /// Describes each surplus item as deleted or kept. Unless `is_real`, nothing is changed.
    pub async fn run(mut self, existing: &Items, file: &Mentions, is_real: bool) -> Reply<Vec<Value>> {
        let (mut fates, mut deleted_hosts) = (Vec::new(), BTreeSet::new());
        self.ahead = self.states.iter().map(|(host, state)| (host.clone(), ahead_in(host, state, file))).collect();
        for (host, state) in self.states {
            self.governing.extend(governing_in(host, state, file, &self.ahead[host], self.readers.get(host)));
        }
        for (identity, value) in existing.0.iter().filter(|(identity, _)| file.lacks(identity)) {
            let item = Object::of(value.clone())?;
            let [host, name] =
                ["vhost", "name"].map(|key| item.get(key).ok().flatten().map_or_else(Name::default, |Short(it)| it));
            let is_protected = |host| {
                self.call.metadata.virtual_hosts.get(host).is_some_and(|it| it.settings.is_protected_from_deletion)
            };
            let protection = (is_protected(&host) && file.lacks_host(&host))
                .then_some("its virtual host is protected from deletion");
            let mut objection =
                protection.or_else(|| self.objection(identity, &item, (&host, &name))).map(String::from);
            if objection.is_none() && is_real {
                objection = match self.delete(identity, &item, (host.clone(), name.clone())).await {
                    Err(problem) if problem.status.is_server_error() => {
                        return Err(problem.at("the pruning has stopped part of the way"));
                    }
                    result => result.err().map(|problem| problem.to_string()),
                };
            }
            match objection {
                Some(_) => self.kept.extend([(host.clone(), section_of(identity), name)]),
                None => deleted_hosts.extend((section_of(identity) == "vhosts").then_some(name)),
            }
            fates.push((identity, value, host, objection));
        }
        // The caller's own permissions go with their virtual host.
        let changes = fates.into_iter().map(|(identity, value, host, objection)| {
            match objection.filter(|_| !deleted_hosts.contains(&host)) {
                None => describe("delete", identity, value),
                Some(detail) => joined(describe("keep", identity, value), json!({ "detail": detail })),
            }
        });
        Ok(changes.collect())
    }

    fn objection(&self, identity: &Identity, item: &Object, (host, name): (&Name, &Name)) -> Option<&'static str> {
        let (state, caller) = (self.states.get(host), &self.call.caller.authenticated.user);
        let named = |key| item.0.get(key).and_then(Value::as_str).map(Name::from_text).unwrap_or_default();
        let is_kept = |queue: &Name| self.kept.contains(&(host.clone(), "queues", queue.clone()));
        let is_ahead = |it: Destination| self.ahead.get(host).is_some_and(|ahead| ahead.contains(&it));
        match section_of(identity) {
            "parameters" if named("component") != parameters::OPERATOR_POLICY.into() => None,
            section @ ("parameters" | "policies") => self
                .governing
                .contains(&(host.clone(), section, name.clone()))
                .then_some("it applies to a queue or an exchange that is kept"),
            "exchanges" if state?.topology().delayed_in(name) > 0 => Some("it holds delayed messages"),
            "exchanges" if is_ahead(Destination::Exchange(name.clone())) => Some(AHEAD),
            "bindings" if is_ahead(Destination::Exchange(named("source"))) => Some(AHEAD),
            "queues" => match self.readers.get(host)?.added_to(state?.queue_info(name)?) {
                queue if queue.messages() > 0 => Some("it holds messages"),
                queue if queue.consumers > 0 => Some("it has consumers"),
                _ if is_ahead(Destination::Queue(name.clone())) => Some(AHEAD),
                _ => lockstep_protocol::topic::client_of(name).map(|_| "it belongs to an MQTT session"),
            },
            "bindings" => {
                (item.0["destination_type"] == "queue" && is_kept(&named("destination"))).then_some("its queue is kept")
            }
            "exchanges" => {
                let mut bound = state?.bindings_from(name);
                bound
                    .any(|it| matches!(&it.destination, Destination::Queue(queue) if is_kept(queue)))
                    .then_some("it feeds a queue that is kept")
            }
            "global_parameters" => {
                (**name == *parameters::CLUSTER_NAME.as_bytes()).then_some("it is the cluster's name")
            }
            "permissions" => (named("user") == *caller).then_some("they are your own"),
            "users" => (name == caller).then_some("it is you"),
            "vhosts" if self.call.metadata.virtual_hosts.get(name)?.settings.is_protected_from_deletion => {
                Some("it is protected from deletion")
            }
            "vhosts" => self
                .kept
                .iter()
                .any(|(host, section, _)| host == name && *section == "queues")
                .then_some("it has a queue that is kept")
                .or(is_in_use(self.states.get(name)?)),
            _ => None,
        }
    }

    async fn delete(&self, identity: &Identity, item: &Object, (virtual_host, name): (Name, Name)) -> Reply<()> {
        let (call, user) = (self.call, || item.name("user"));
        let host = || {
            let group =
                call.metadata.group_of(&virtual_host).ok_or_else(|| Problem::missing("its virtual host is gone"))?;
            Reply::Ok(Host { name: virtual_host.clone(), group })
        };
        let policy = async |kind| {
            let definitions = [Definition::Policy { kind, name: name.clone(), policy: None }];
            committed(call.api.operator.define_as(&call.caller.authenticated.user, host()?.group, &definitions)).await
        };
        let command = match (section_of(identity), item.0.get("component").and_then(Value::as_str)) {
            ("queues", _) => {
                // The machine checks again, since a message or a consumer may have come in the meantime.
                let if_unused = item.0["arguments"]["x-queue-type"] != "stream";
                return call
                    .perform(host()?, Request::DeleteQueue { name: name.clone(), if_unused, if_empty: true })
                    .await;
            }
            ("bindings", _) => {
                let end =
                    if item.0["destination_type"] == "queue" { Destination::Queue } else { Destination::Exchange };
                let binding = bindings::parse(item, item.name("source")?, end(item.name("destination")?))?;
                let stored =
                    self.bindings.get(&virtual_host).and_then(|all| all.get(&bindings::declared(&binding).to_string()));
                for binding in stored.cloned().unwrap_or_else(|| vec![binding]) {
                    call.perform(host()?, Request::Unbind(binding.into())).await?;
                }
                return Ok(());
            }
            ("exchanges", _) => {
                let state = call.api.state(host()?.group, Subject::Exchange(name.clone())).await?;
                return match state.topology().delayed_in(&name) {
                    0 => call.perform(host()?, Request::DeleteExchange { name: name.clone(), if_unused: false }).await,
                    _ => Err(Problem::invalid("it holds delayed messages")),
                };
            }
            ("policies", _) => return policy(PolicyKind::User).await,
            (_, Some(parameters::OPERATOR_POLICY)) => return policy(PolicyKind::Operator).await,
            (_, Some(parameters::HOST_LIMITS)) => {
                let none =
                    Object(item.require::<Object>("value")?.0.into_iter().map(|(key, _)| (key, Value::Null)).collect());
                return call.register(&limits::parse(&none, &Holder::VirtualHost(virtual_host.clone()))?).await;
            }
            (_, Some(component)) => {
                let key = ParameterKey::OfHost {
                    virtual_host: virtual_host.clone(),
                    component: component.into(),
                    name: name.clone(),
                };
                MetadataCommand::Parameter { key, setting: None }
            }
            ("global_parameters", _) => {
                MetadataCommand::Parameter { key: ParameterKey::Global(name.clone()), setting: None }
            }
            ("permissions", _) => {
                MetadataCommand::Grant { user: user()?, virtual_host: virtual_host.clone(), grant: None }
            }
            ("topic_permissions", _) => MetadataCommand::TopicGrant {
                user: user()?,
                virtual_host: virtual_host.clone(),
                exchange: item.name("exchange")?,
                grant: None,
            },
            ("users", _) => MetadataCommand::User { name: name.clone(), account: None },
            ("vhosts", _) => {
                // Only a queue can be deleted on the condition that it is empty, so a virtual host goes after its queues.
                let group = call.metadata.group_of(&name).ok_or_else(|| Problem::missing("it is gone"))?;
                let summary = committed(call.api.operator.summary(group, false)).await?.map(|(_, it)| it);
                if summary.is_none_or(|it| it.queues + it.messages + it.retained + it.mqtt_sessions > 0) {
                    return Err(Problem::invalid("it still has queues or messages"));
                }
                MetadataCommand::VirtualHost { name: name.clone(), settings: None }
            }
            (section, _) => unreachable!("there is no section {section}"),
        };
        call.register(&[command]).await
    }
}

fn is_in_use(state: &VirtualHost) -> Option<&'static str> {
    let summary = state.summary(false);
    (summary.messages + summary.retained + summary.mqtt_sessions > 0).then_some("it holds messages or MQTT sessions")
}

/// All that lies downstream of an exchange with delayed messages, or of the dead letters of a surplus queue with messages.
fn ahead_in(host: &Name, state: &VirtualHost, file: &Mentions) -> BTreeSet<Destination> {
    let topology = state.topology();
    let delaying = topology.exchanges().map(|(name, _)| name).filter(|name| topology.delayed_in(name) > 0);
    let stays =
        |queue: &Name| file.lacks_queue(host, queue) && state.queue_info(queue).is_some_and(|it| it.messages() > 0);
    let outlets = state.dead_letter_routes().filter(|(queue, ..)| stays(queue)).map(|(_, exchange, key)| match key {
        Some(queue) if exchange.is_empty() => Destination::Queue(queue.clone()),
        _ => Destination::Exchange(exchange.clone()),
    });
    let (mut pending, mut ahead) =
        (Vec::from_iter(delaying.cloned().map(Destination::Exchange).chain(outlets)), BTreeSet::new());
    while let Some(next) = pending.pop() {
        if let (true, Destination::Exchange(name)) = (ahead.insert(next.clone()), &next) {
            pending.extend(state.bindings_from(name).map(|binding| binding.destination));
            pending.extend(topology.alternate_of(name).cloned().map(Destination::Exchange));
        }
    }
    ahead
}

/// The policies of the surplus queues that are in use or lie ahead, and of the exchanges that lie ahead.
fn governing_in(
    host: &Name,
    state: &VirtualHost,
    file: &Mentions,
    ahead: &BTreeSet<Destination>,
    readers: Option<&Readers>,
) -> Vec<(Name, &'static str, Name)> {
    let (topology, mut policies) = (state.topology(), Vec::new());
    for name in state.queue_names().filter(|name| file.lacks_queue(host, name)) {
        let is_ahead = ahead.contains(&Destination::Queue(name.clone()));
        let queue = readers.zip(state.queue_info(name)).map(|(readers, queue)| readers.added_to(queue));
        if let Some(queue) = queue.filter(|it| is_ahead || it.messages() > 0 || it.consumers > 0) {
            policies.extend(
                ["parameters", "policies"].into_iter().zip(topology.policies_of_queue(name, &queue.definition)),
            );
        }
    }
    for destination in ahead {
        if let Destination::Exchange(name) = destination {
            policies.push(("policies", topology.policy_of_exchange(name)));
        }
    }
    policies.into_iter().filter_map(|(section, policy)| Some((host.clone(), section, policy?.0.clone()))).collect()
}
