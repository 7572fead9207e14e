//! Routes for policies and operator policies.

use super::call::{Call, Host, blocking, done, saved_but};
use super::json::joined;
use super::problem::committed;
use super::{Problem, Reply, json};
use crate::input::{Integer, Object};
use axum::Extension;
use lockstep_actors::Extensions;
use lockstep_protocol::log::{AppliesTo, Definition, Policy, PolicyKind};
use lockstep_protocol::machine::{Subject, VirtualHost};
use lockstep_protocol::{LogTime, Name};
use serde_json::{Value, json};

const TARGETS: [(&str, AppliesTo); 6] = [
    ("all", AppliesTo::All),
    ("exchanges", AppliesTo::Exchanges),
    ("queues", AppliesTo::Queues),
    ("classic_queues", AppliesTo::ClassicQueues),
    ("quorum_queues", AppliesTo::QuorumQueues),
    ("streams", AppliesTo::Streams),
];

#[derive(serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
struct PolicyKeys {
    definition: Object,
    pattern: String,
    apply_to: Option<String>,
    priority: Option<Integer>,
}

pub(super) async fn list(call: Call, Extension(kind): Extension<PolicyKind>) -> Reply {
    call.list(call.states(Subject::Policies).await?.iter().flat_map(|(host, state)| rows(&call, host, state, kind)))
}

pub(super) async fn get(call: Call, Extension(kind): Extension<PolicyKind>) -> Reply {
    call.one(find(&call, kind).await?)
}

pub(super) async fn put(call: Call, Extension(kind): Extension<PolicyKind>, body: Object) -> Reply {
    let (policy, existed) = (parse(&body, kind)?, find(&call, kind).await.is_ok());
    let extensions = call.api.operator.extensions();
    refuse_unknown_keys(&policy, &extensions)?;
    let idle = idleness(&policy, &extensions).map(|idle| format!("policy '{}': {idle}", call.name("name")));
    set(&call, kind, Some(policy)).await?;
    saved_but(existed, idle.into_iter().collect())
}

/// Lists what a policy would match if it were set, each with the policy that would then apply to it.
pub(super) async fn matches(call: Call, Extension(kind): Extension<PolicyKind>, body: Object) -> Reply {
    let (policy, name) = (parse(&body, kind)?, call.name("name"));
    let mut state = call.api.state(call.host().await?.group, Subject::Everything).await?;
    let list = move || {
        state.define(Definition::Policy { kind, name: name.clone(), policy: Some(policy.clone()) }, LogTime(0))?;
        let (topology, mut rows) = (state.topology(), Vec::new());
        let mut add = |kind, matched: &Name, best: Option<(&Name, _)>| {
            rows.push(
                json!({ "kind": kind, "name": matched.to_text(), "policy": best.map(|(name, _)| name.to_text()) }),
            )
        };
        for matched in state.queue_names().filter(|it| policy.pattern.matches(it)) {
            let Some(info) = state.queue_info(matched).filter(|it| policy.is_for(&it.definition)) else { continue };
            add(
                "queue",
                matched,
                topology.policies_of_queue(matched, &info.definition)[usize::from(kind == PolicyKind::User)],
            );
        }
        let is_for_exchanges =
            kind == PolicyKind::User && matches!(policy.applies_to, AppliesTo::All | AppliesTo::Exchanges);
        for (matched, _) in topology.exchanges().filter(|(it, _)| is_for_exchanges && policy.pattern.matches(it)) {
            add("exchange", matched, topology.policy_of_exchange(matched));
        }
        call.list(rows)
    };
    blocking(list).await
}

pub(super) async fn delete(call: Call, Extension(kind): Extension<PolicyKind>) -> Reply {
    find(&call, kind).await?;
    set(&call, kind, None).await.and(done())
}

async fn set(call: &Call, kind: PolicyKind, policy: Option<Policy>) -> Reply<()> {
    call.confirm_rank().await?;
    let definitions = [Definition::Policy { kind, name: call.name("name"), policy }];
    committed(call.api.operator.define_as(&call.caller.authenticated.user, call.host().await?.group, &definitions))
        .await
}

pub(super) fn parse(fields: &Object, kind: PolicyKind) -> Reply<Policy> {
    let keys: PolicyKeys = fields.read()?;
    let target = keys.apply_to.as_deref().unwrap_or("all");
    let unknown =
        || Problem::invalid(format!("'apply-to' has to be one of {}", TARGETS.map(|(name, _)| name).join(", ")));
    let policy = Policy {
        pattern: keys.pattern.as_str().into(),
        applies_to: TARGETS.iter().find(|(name, _)| *name == target).ok_or_else(unknown)?.1,
        priority: keys.priority.unwrap_or_default().0,
        definition: keys.definition.into_settings("definition")?,
    };
    Ok(policy.check_new(kind).map(|()| policy)?)
}

/// Refuses an unknown key, since a misspelt one would look as if it worked.
pub(super) fn refuse_unknown_keys(policy: &Policy, extensions: &Extensions) -> Reply<()> {
    let Some(key) = idle_keys(policy, extensions).find(|key| Policy::known_keys().all(|known| known != key)) else {
        return Ok(());
    };
    let nearest = crate::text::closest(key.to_lowercase().trim_start_matches("x-"), Policy::known_keys());
    let advice = nearest.map_or(String::new(), |nearest| format!("; did you mean '{nearest}'?"));
    Err(Problem::invalid(format!("invalid policy: there is no key '{key}'{advice}")))
}

fn idle_keys(policy: &Policy, extensions: &Extensions) -> impl Iterator<Item = String> {
    let keys = policy.idle_keys().map(|key| Name::from(key).to_string());
    keys.filter(|key| !extensions.policy_prefixes.iter().any(|prefix| key.starts_with(prefix)))
}

/// Returns a sentence that says which parts of the policy have no effect, if any.
pub(super) fn idleness(policy: &Policy, extensions: &Extensions) -> Option<String> {
    let keys: Vec<_> = idle_keys(policy, extensions).collect();
    match policy.key_unfit_for_streams().filter(|_| policy.applies_to == AppliesTo::Streams) {
        Some(key) => Some(format!("it is kept, but applies to no stream, since it has the key {key}")),
        _ => (!keys.is_empty()).then(|| format!("these keys are kept, but have no effect: {}", keys.join(", "))),
    }
}

/// Returns the policies as a definitions file has them.
pub(super) fn declared(state: &VirtualHost, kind: PolicyKind) -> impl Iterator<Item = Value> {
    state.topology().policies(kind).map(|(name, policy)| {
        json!({
            "name": name.to_text(),
            "pattern": policy.pattern.text(),
            "apply-to": TARGETS.iter().find(|(_, target)| *target == policy.applies_to).map(|(name, _)| name),
            "priority": policy.priority,
            "definition": json::of_arguments(policy.definition.view()),
        })
    })
}

fn rows(call: &Call, host: &Host, state: &VirtualHost, kind: PolicyKind) -> Vec<Value> {
    let extensions = call.api.operator.extensions();
    let rows = declared(state, kind).zip(state.topology().policies(kind)).map(|(row, (_, policy))| {
        let idle = Some(Vec::from_iter(idle_keys(policy, &extensions))).filter(|keys| !keys.is_empty());
        joined(row, json!({ "vhost": host.name.to_text(), "keys_without_effect": idle }))
    });
    rows.collect()
}

async fn find(call: &Call, kind: PolicyKind) -> Reply<Value> {
    let (name, host) = (call.name("name"), call.host().await?);
    let state = call.api.state(host.group, Subject::Policies).await?;
    let found = rows(call, &host, &state, kind).into_iter().find(|policy| policy["name"] == name.to_text());
    found.ok_or_else(|| Problem::missing(format!("no policy '{name}'")))
}
