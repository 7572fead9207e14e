//! Working out the changes that a definitions file asks for, by trying them on copies of the state.

use super::changes::Items;
use crate::http::{
    Problem, Reply, bindings, exchanges, limits, parameters, permissions, policies, queues, users, virtual_hosts,
};
use crate::input::{Flag, Object, Short};
use crate::links::UPSTREAM_SET;
use crate::plugin::Objection;
use lockstep_actors::{Extensions, GUEST, is_hash_of};
use lockstep_protocol::log::{Account, Definition, Destination, Holder, MetadataCommand, ParameterKey, PolicyKind};
use lockstep_protocol::machine::{Metadata, QueueInfo, VirtualHost};
use lockstep_protocol::{LogTime, Name};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

type Step = fn(&mut Plan, &Object) -> Reply<()>;

/// The sections in order of dependency, each with whether it belongs to a virtual host.
const SECTIONS: [(&str, bool, Step); 10] = [
    ("users", false, Plan::user),
    ("vhosts", false, Plan::virtual_host),
    ("permissions", false, Plan::permission),
    ("topic_permissions", false, Plan::topic_permission),
    ("global_parameters", false, Plan::global_parameter),
    ("parameters", true, Plan::parameter),
    ("policies", true, Plan::policy),
    ("exchanges", true, Plan::exchange),
    ("queues", true, Plan::queue),
    ("bindings", true, Plan::binding),
];

/// The keys that only say where the file comes from.
const REMARKS: [&str; 9] = [
    "rabbit_version",
    "rabbitmq_version",
    "product_name",
    "product_version",
    "rabbitmq_definition_format",
    "original_cluster_name",
    "original_vhost_name",
    "explanation",
    "description",
];

/// The key under which Lockstep 0.1.0 lists what its export lacks. An import reports those lines.
const NOT_EXPORTED: &str = "not_exported";

/// The keys that describe the virtual host itself, in the file of a single one.
const OF_THE_HOST: [&str; 2] = ["metadata", "limits"];

pub(in crate::http) struct Plan {
    pub(super) users: Vec<(Name, users::Wanted)>,
    pub(super) commands: Vec<MetadataCommand>,
    pub(super) definitions: BTreeMap<Name, Vec<Definition>>,
    pub not_honoured: Vec<String>,
    /// The queues of the file that hold messages already, with their virtual hosts and whether they are streams.
    pub occupied: Vec<(Name, Name, bool)>,
    /// A line for each parameter that waits to be resumed.
    pub paused: Vec<String>,
    scope: Scope,
    /// The metadata and the states as they will be after the import.
    metadata: Metadata,
    states: BTreeMap<Name, VirtualHost>,
    /// By virtual host, the JSON of the bindings with arguments that were there before.
    bound: BTreeMap<Name, BTreeSet<String>>,
    extensions: Extensions,
    /// The author of the parameters that name none.
    pub(super) importer: Option<Name>,
    is_of_first_release: bool,
    /// The tags of the file's `guest`, if it has been left out and there is no other.
    absent_guest: Option<Vec<String>>,
}

impl Plan {
    pub fn of(
        Object(mut file): Object,
        mut scope: Scope,
        metadata: Metadata,
        states: BTreeMap<Name, VirtualHost>,
        extensions: Extensions,
    ) -> Reply<Self> {
        if !SECTIONS.iter().any(|(section, ..)| file.contains_key(*section)) {
            return Err(Problem::invalid("it is not a definitions file: it has no users, vhosts, queues or the like"));
        }
        let items = file.values().filter_map(Value::as_array).flatten();
        if scope.only.is_some() && BTreeSet::from_iter(items.filter_map(|item| item["vhost"].as_str())).len() > 1 {
            return Err(Problem::invalid("the file is of several virtual hosts, so it cannot be imported into one"));
        }
        let importer = scope.by.clone();
        scope.by.take_if(|_| file.contains_key("permissions"));
        let says = |key, text: &str| file.get(key).is_some_and(|value| value == text);
        let mut plan = Self {
            users: Vec::new(),
            commands: Vec::new(),
            definitions: BTreeMap::new(),
            not_honoured: Vec::new(),
            occupied: Vec::new(),
            paused: Vec::new(),
            is_of_first_release: says("product_name", "Lockstep") && says("product_version", "0.1.0"),
            absent_guest: None,
            bound: states
                .iter()
                .map(|(host, state)| (host.clone(), bindings::by_json(state).into_keys().collect()))
                .collect(),
            scope,
            metadata,
            states,
            extensions,
            importer,
        };
        let of_the_host = Object(OF_THE_HOST.iter().filter_map(|key| file.remove_entry(*key)).collect());
        if let Some(name) = plan.scope.only.clone() {
            plan.settle_host(&of_the_host, name)?;
        }
        for (section, is_of_host, step) in SECTIONS {
            let items = match file.remove(section).unwrap_or_default() {
                Value::Null => continue,
                Value::Array(items) => items,
                _ => return Err(Problem::invalid(format!("'{section}' has to be a list"))),
            };
            if !is_of_host && plan.scope.only.is_some() {
                let line = format!("{section}: left out, since the import is into one virtual host");
                plan.not_honoured.extend((!items.is_empty()).then_some(line));
                continue;
            }
            for (number, item) in items.into_iter().enumerate() {
                let planned = Object::of(item).map_err(Problem::from).and_then(|item| step(&mut plan, &item));
                planned.map_err(|problem| problem.at(&format!("{section}[{number}]")))?;
            }
        }
        if let Some(Value::Array(lines)) = file.remove(NOT_EXPORTED) {
            plan.not_honoured.extend(lines.iter().filter_map(Value::as_str).map(|line| Name::from(line).to_string()));
        }
        let unknown = file.keys().filter(|key| !REMARKS.contains(&key.as_str()));
        plan.not_honoured.extend(unknown.map(|key| format!("{key:?}: left out, since there is no such section")));
        Ok(plan)
    }

    /// Returns the items as they will be after the import.
    pub(super) fn outcome(&self, before: &Metadata) -> Items {
        let (mut metadata, mut states) = (self.metadata.clone(), self.states.clone());
        for (name, wanted) in &self.users {
            let old = before.users.get(name).and_then(|user| user.account.password.as_ref());
            metadata
                .users
                .get_mut(name)
                .into_iter()
                .for_each(|user| Arc::make_mut(user).account.password = wanted.foreseen_hash(old));
        }
        for (host, definitions) in &self.definitions {
            let version = metadata.placements.members.machine_version;
            let state = states.entry(host.clone()).or_insert_with(|| VirtualHost::fresh_at(version));
            let policies = definitions.iter().filter(|it| matches!(it, Definition::Policy { .. }));
            policies.for_each(|policy| _ = state.define(policy.clone(), LogTime(0)));
        }
        Items::of(&metadata, &states, self.scope.only.as_ref())
    }

    fn user(&mut self, item: &Object) -> Reply<()> {
        let (name, wanted) = (item.name("name")?, users::parse(item)?);
        if *name == *GUEST.as_bytes() && wanted.has_password(GUEST) && !self.has_well_known_guest() {
            self.not_honoured.push(format!("user '{name}': left out, since everybody knows its password"));
            self.absent_guest =
                Some(wanted.tags.unwrap_or_default()).filter(|_| !self.metadata.users.contains_key(&name));
            return Ok(());
        }
        self.not_honoured.extend(wanted.doubtful_tags(&name));
        let old = self.metadata.users.get(&name).map(|user| user.account.tags.clone());
        let account = Account { password: None, tags: wanted.tags.clone().or(old).unwrap_or_default() };
        self.users.push((name.clone(), wanted));
        self.metadata.change(MetadataCommand::User { name: name.clone(), account: Some(account) });
        self.limits(item.get("limits")?, Holder::User(name))
    }

    fn has_well_known_guest(&self) -> bool {
        let hash = self.metadata.users.get(GUEST.as_bytes()).and_then(|user| user.account.password.as_ref());
        hash.is_some_and(|hash| is_hash_of(hash, GUEST.as_bytes()))
    }

    /// Returns the tags that the item's user would have had, if that user is a `guest` who was left out.
    fn absent_user(&self, item: &Object) -> Option<&[String]> {
        self.absent_guest.as_deref().filter(|_| item.0.get("user").is_some_and(|user| user == GUEST))
    }

    fn virtual_host(&mut self, item: &Object) -> Reply<()> {
        self.settle_host(item, item.name("name")?)
    }

    fn settle_host(&mut self, item: &Object, name: Name) -> Reply<()> {
        let is_new = !self.metadata.virtual_hosts.contains_key(&name);
        let (command, lacks) = virtual_hosts::parse(item, &self.metadata, name.clone())?;
        self.not_honoured.extend(lacks.map(|lacks| format!("vhost '{name}': {lacks}")));
        self.register(command);
        if let Some(command) = virtual_hosts::tracing(item, &name)? {
            self.register(command);
        }
        if let Some(user) = self.scope.by.as_ref().filter(|_| is_new) {
            self.register(virtual_hosts::granted_to(user, &name));
        }
        self.definitions.entry(name.clone()).or_default();
        self.limits(item.get("limits")?, Holder::VirtualHost(name))
    }

    fn permission(&mut self, item: &Object) -> Reply<()> {
        if self.absent_user(item).is_some() {
            return Ok(());
        }
        permissions::parse(item, &self.metadata, item.name("user")?, item.name("vhost")?).map(|it| self.register(it))
    }

    fn topic_permission(&mut self, item: &Object) -> Reply<()> {
        if self.absent_user(item).is_some() {
            return Ok(());
        }
        permissions::parse_topic(item, &self.metadata, item.name("user")?, item.name("vhost")?)
            .map(|it| self.register(it))
    }

    fn global_parameter(&mut self, item: &Object) -> Reply<()> {
        let command = match &*item.require::<String>("name")? {
            parameters::CLUSTER_NAME => MetadataCommand::ClusterName(Some(item.name("value")?.to_text())),
            _ => {
                let (key, setting) = (ParameterKey::Global(item.name("name")?), Some(parameters::parse(item, None)?));
                MetadataCommand::Parameter { key, setting }
            }
        };
        self.register(command);
        Ok(())
    }

    fn parameter(&mut self, item: &Object) -> Reply<()> {
        let (virtual_host, component, name) = (self.host_of(item)?, item.name("component")?, item.name("name")?);
        match &*component.to_text() {
            parameters::HOST_LIMITS => self.limits(item.get("value")?, Holder::VirtualHost(virtual_host)),
            parameters::OPERATOR_POLICY => {
                self.set_policy(virtual_host, PolicyKind::Operator, name, &item.get("value")?.unwrap_or_default())
            }
            _ => self.set_parameter(item, virtual_host, component, name),
        }
    }

    fn set_parameter(&mut self, item: &Object, host: Name, component: Name, name: Name) -> Reply<()> {
        let is_by_absent_administrator =
            self.absent_user(item).is_some_and(|tags| tags.iter().any(|it| it == "administrator"));
        let author = item.get(parameters::AUTHOR)?.filter(|_| !is_by_absent_administrator).map(|Short(name)| name);
        let absent_author = author.clone().filter(|name| !self.metadata.users.contains_key(name));
        let (what, starts_nothing) = (format!("{component} '{name}'"), *component == *UPSTREAM_SET.as_bytes());
        let key = ParameterKey::OfHost { virtual_host: host.clone(), component, name };
        let mut setting = parameters::parse(item, author.or(self.importer.clone()))?;
        if self.is_of_first_release {
            setting = parameters::of_first_release(&key, setting);
        }
        let would_start = !starts_nothing && parameters::current(&self.metadata, &key).is_none_or(|it| it != setting);
        let verdict = self.extensions.check_parameter(&self.metadata, &key, &setting);
        let absence = absent_author.map(|user| format!("it acts as '{user}', who is no user here"));
        if let (Some(absence), Some(Ok(()))) = (&absence, &verdict) {
            self.note(&what, &host, &format!("{absence}; add that user with its permissions, or set it again"));
        }
        match verdict {
            None => self.note(&what, &host, "it is kept, but nothing here acts on it"),
            Some(Err(Objection::Unsupported(cause))) => {
                self.note(&what, &host, &format!("it is kept, but it does not run: {cause}"))
            }
            Some(Err(objection)) => {
                let absence = absence.map_or(String::new(), |absence| format!("; {absence}"));
                return Err(Problem::invalid(format!("{objection}{absence}")));
            }
            // The cluster that was backed up may still be running links from the same sources.
            Some(Ok(()))
                if would_start && (self.scope.is_restore || item.get(parameters::PAUSED)? == Some(Flag(true))) =>
            {
                self.paused.push(format!("{what} in vhost '{host}'"));
                self.register(MetadataCommand::Pause { key: key.clone(), is_paused: true });
            }
            Some(Ok(())) => {}
        }
        self.register(MetadataCommand::Parameter { key, setting: Some(setting) });
        Ok(())
    }

    fn policy(&mut self, item: &Object) -> Reply<()> {
        self.set_policy(self.host_of(item)?, PolicyKind::User, item.name("name")?, item)
    }

    fn set_policy(&mut self, host: Name, kind: PolicyKind, name: Name, fields: &Object) -> Reply<()> {
        let policy = policies::parse(fields, kind)?;
        // A policy that a cluster already had must not keep it from starting, or from being restored.
        let is_stored = self.state(&host).topology().policies(kind).any(|stored| stored == (&name, &policy));
        if !self.scope.is_restore && !is_stored {
            policies::refuse_unknown_keys(&policy, &self.extensions)?;
        }
        if let Some(idle) = policies::idleness(&policy, &self.extensions) {
            self.note(&format!("policy '{name}'"), &host, &idle);
        }
        // The policy is valid, and is not tried on the copy because that would scan every queue.
        self.definitions.entry(host).or_default().push(Definition::Policy { kind, name, policy: Some(policy) });
        Ok(())
    }

    fn exchange(&mut self, item: &Object) -> Reply<()> {
        let (host, definition) = (self.host_of(item)?, exchanges::parse(item)?);
        let Some(name) = item.require::<Short>("name")?.non_empty() else { return Ok(()) };
        let (what, exists) =
            (format!("exchange '{name}'"), self.state(&host).topology().exchange_definition(&name).is_some());
        if self.state(&host).topology().delayed_in(&name) > 0 {
            self.occupied.push((host.clone(), name.clone(), false));
        }
        let is_among = |kinds: &[String]| kinds.iter().any(|kind| kind.as_bytes() == &*definition.kind);
        let (is_known, has_plugin) =
            (is_among(&self.extensions.exchange_types), is_among(&self.extensions.plugin_types));
        let lacks = match &definition.kind {
            kind if !is_known && kind.starts_with(b"x-") => format!("there is no type '{kind}'"),
            // The standard exchanges cannot be changed, and exports differ on how they describe them.
            _ if name.starts_with(b"amq.") && exists => return Ok(()),
            _ if name.starts_with(b"amq.") => "its name is reserved".into(),
            _ => return self.define(host, &what, exists, Definition::Exchange { name, definition, has_plugin }),
        };
        self.note(&what, &host, &format!("left out, since {lacks}"));
        Ok(())
    }

    fn queue(&mut self, item: &Object) -> Reply<()> {
        let (host, name, mut definition) = (self.host_of(item)?, item.name("name")?, queues::parse(item)?);
        // A queue in a file is durable by default, unlike one in a PUT.
        definition.durable = item.get("durable")? != Some(Flag(false));
        // Some versions of RabbitMQ export the type beside the arguments, or as "undefined" in them.
        let given =
            definition.arguments.get("x-queue-type").and_then(|it| it.as_string()).filter(|it| *it != b"undefined");
        let kind = given.map(Name::from).or(item.get::<String>("type")?.map(|kind| kind.as_bytes().into()));
        definition.arguments = definition.arguments.view().iter().filter(|(key, _)| *key != b"x-queue-type").collect();
        definition.arguments =
            kind.iter().fold(definition.arguments, |all, kind| all.with_string("x-queue-type", &**kind));
        let (what, existing) = (format!("queue '{name}'"), self.state(&host).queue_info(&name));
        if let Some(kind) = kind.filter(|kind| **kind == *b"rabbit_mqtt_qos0_queue") {
            self.note(&what, &host, &format!("left out, since there is no type '{kind}'"));
            return Ok(());
        }
        let is_stream = definition.arguments.get("x-queue-type").and_then(|it| it.as_string()) == Some(b"stream");
        if self.scope.is_restore && existing.as_ref().is_some_and(|it| it.stream.is_some() != is_stream) {
            let cause = format!("{what} is a stream either here or in the backup, and not in both; use another name");
            return Err(Problem::invalid(cause));
        }
        if let Some(mirror) = existing.as_ref().and_then(|it| it.copied_by.as_ref()).filter(|_| self.scope.is_restore) {
            let cause = format!("{what} is the copy of the mirror '{mirror}' here; promote it, or use another name");
            return Err(Problem::invalid(cause));
        }
        // A stream that has given out offsets could not have the backup's.
        let is_used = |it: &&QueueInfo| it.messages() > 0 || it.stream.is_some_and(|stream| stream.next > 0);
        self.occupied
            .extend(existing.as_ref().filter(is_used).map(|it| (host.clone(), name.clone(), it.stream.is_some())));
        let definition = self.metadata.virtual_hosts[&host].settings.complete(definition);
        self.define(host, &what, existing.is_some(), Definition::Queue { name, definition })
    }

    fn binding(&mut self, item: &Object) -> Reply<()> {
        let (host, name) = (self.host_of(item)?, item.name("destination")?);
        let Short(source) = item.get("source")?.unwrap_or_default();
        let (is_queue, destination) = match &*item.require::<String>("destination_type")? {
            "queue" => (true, Destination::Queue(name.clone())),
            "exchange" => (false, Destination::Exchange(name.clone())),
            _ => return Err(Problem::invalid("'destination_type' has to be queue or exchange")),
        };
        let what = format!("the binding of '{name}' to '{source}'");
        let state = self.state(&host);
        let has_exchange = |name: &Name| state.topology().exchange_definition(name).is_some();
        let has_destination = if is_queue { state.queue_info(&name).is_some() } else { has_exchange(&name) };
        // rabbitmqctl exports all bindings, but neither exclusive queues nor internal exchanges.
        let absent = match source.is_empty() || has_exchange(&source) {
            true => (!has_destination).then_some(&name),
            false => Some(&source),
        };
        if let Some(absent) = absent {
            self.note(&what, &host, &format!("left out, since there is no '{absent}'"));
            return Ok(());
        }
        match bindings::parse(item, source, destination)? {
            implicit if implicit.source.is_empty() && is_queue && implicit.key == name => Ok(()),
            known if self.bound.get(&host).is_some_and(|all| all.contains(&bindings::declared(&known).to_string())) => {
                Ok(())
            }
            binding => self.define(host, &what, false, Definition::Binding(binding)),
        }
    }

    /// Adds a definition to the plan. As in RabbitMQ, what exists is not changed.
    fn define(&mut self, host: Name, what: &str, exists: bool, definition: Definition) -> Reply<()> {
        match self.state(&host).define(definition.clone(), LogTime(0)) {
            Ok(()) if exists => {}
            Ok(()) => self.definitions.entry(host).or_default().push(definition),
            Err(fault) if exists => self.note(what, &host, &format!("it exists, and stays as it is: {}", fault.text)),
            Err(fault) => return Err(Problem::invalid(format!("{} in vhost '{host}'", fault.text))),
        }
        Ok(())
    }

    fn limits(&mut self, limits: Option<Object>, holder: Holder) -> Reply<()> {
        for command in limits::parse(&limits.unwrap_or_default(), &holder)? {
            self.register(command);
        }
        Ok(())
    }

    fn register(&mut self, command: MetadataCommand) {
        self.metadata.change(command.clone());
        self.commands.push(command);
    }

    fn host_of(&self, item: &Object) -> Reply<Name> {
        let advice = "'vhost' is missing; the file of one virtual host has to be imported into a virtual host";
        let given = item.get("vhost")?.map(|Short(name)| name);
        let name = self.scope.only.clone().or(given).ok_or_else(|| Problem::invalid(advice))?;
        match self.metadata.virtual_hosts.contains_key(&name) {
            true => Ok(name),
            false => Err(Problem::invalid(format!("no vhost '{name}', here or in the file"))),
        }
    }

    fn state(&mut self, host: &Name) -> &mut VirtualHost {
        let version = self.metadata.placements.members.machine_version;
        self.states.entry(host.clone()).or_insert_with(|| VirtualHost::fresh_at(version))
    }

    fn note(&mut self, what: &str, host: &Name, fate: &str) {
        self.not_honoured.push(format!("{what} in vhost '{host}': {fate}"));
    }
}

#[derive(Default)]
pub(crate) struct Scope {
    /// Everything goes into this virtual host, whatever the file says.
    pub only: Option<Name>,
    /// Who gets permissions in the virtual hosts that are added, unless the file has permissions of its own.
    pub by: Option<Name>,
    pub is_restore: bool,
    /// The file is known to be of this virtual host alone, so the others need not be serving.
    pub touched: Option<Name>,
}
