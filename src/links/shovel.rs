//! Parsing a shovel's parameter into a plan.

use super::keys::{Checked, Keys, invalid, number};
use super::plan::{Id, Intake, Kind, Plan, Queue, Rewrite, Source, Target, Trail, name_at_source};
use lockstep_actors::plugin::{Objection, Parameter};
use lockstep_protocol::log::Quota;
use lockstep_protocol::message::{Property, parse_expiration};
use serde_json::Value;

/// The queue of a shovel from an exchange expires after a week unused, in case the shovel's cluster is gone for good.
const OWN_QUEUE_EXPIRY_MILLIS: i64 = 7 * 24 * 3_600_000;

const TEXT_PROPERTIES: [(&str, Property); 8] = [
    ("content_type", Property::ContentType),
    ("content_encoding", Property::ContentEncoding),
    ("correlation_id", Property::CorrelationId),
    ("reply_to", Property::ReplyTo),
    ("message_id", Property::MessageId),
    ("type", Property::Kind),
    ("user_id", Property::UserId),
    ("app_id", Property::AppId),
];

pub(super) fn plan(parameter: &Parameter, cluster_id: &str) -> Checked<Plan> {
    let mut keys = Keys::of(parameter)?;
    for key in ["src-protocol", "dest-protocol"] {
        if keys.word(key, &["amqp091", "local", "amqp10"])? == Some("amqp10") {
            return Err(Objection::Unsupported(format!("'{key}': a shovel does not speak AMQP 1.0")));
        }
    }
    let (source_uris, destination_uris) = (keys.uris("src-uri"), keys.uris("dest-uri"));
    let (source, target) = (source(&mut keys, parameter, cluster_id), target(&mut keys)?);
    let (pace, rewrite) = (keys.pace(&["src-prefetch-count", "prefetch-count"])?, rewrite(&mut keys)?);
    keys.ignore(&["internal", "internal_owner", "src-consumer-name"]);
    // A misspelt key also makes the right one missing, and is the better clue.
    keys.finish()?;
    let (source_uris, source, destination_uris) = (source_uris?, source?, destination_uris?);
    let is_own_source = matches!(&target, Target::Queue(queue) if queue.name == source.queue.name);
    if is_own_source && source_uris == destination_uris && source.quota == Quota::Unlimited {
        return invalid("it would move a queue's messages into the same queue for ever");
    }
    let (id, parameter) = (Id::of(Kind::Shovel, parameter), parameter.clone());
    Ok(Plan { id, parameter, source_uris, source, destination_uris, target, pace, rewrite })
}

fn source(keys: &mut Keys, parameter: &Parameter, cluster_id: &str) -> Checked<Source> {
    let (queue, exchange, key) = (keys.name("src-queue"), keys.name("src-exchange"), keys.short("src-exchange-key"));
    let (arguments, is_predeclared) = (keys.table("src-queue-args"), keys.flag("src-predeclared"));
    let (consumer_arguments, quotas) =
        (keys.table("src-consumer-args"), ["src-delete-after", "delete-after"].map(|key| quota(keys, key)));
    let ([quota, older], arguments) = (quotas, arguments?);
    let quota = quota?.or(older?).unwrap_or(Quota::Unlimited);
    // A shovel that declared an empty queue under a mistyped name would report that it had moved the backlog.
    let may_declare = is_predeclared != Ok(true) && quota == Quota::Unlimited;
    let (queue, intake) = match (queue?, exchange?) {
        (Some(name), None) => (Queue { name, arguments: may_declare.then_some(arguments) }, None),
        (None, Some(exchange)) => {
            let key = key.clone()?.unwrap_or_default();
            let name = name_at_source("shovel", cluster_id, &parameter.virtual_host, &parameter.name);
            let arguments = match arguments.get("x-expires") {
                Some(_) => arguments,
                None => arguments.with_integer("x-expires", OWN_QUEUE_EXPIRY_MILLIS),
            };
            (Queue { name, arguments: Some(arguments) }, Some(Intake::Key { exchange, key }))
        }
        _ => return invalid("give either 'src-queue' or 'src-exchange'"),
    };
    key.and(is_predeclared)?;
    Ok(Source { queue, consumer_arguments: consumer_arguments?, quota, intake })
}

fn quota(keys: &mut Keys, key: &'static str) -> Checked<Option<Quota>> {
    keys.read(key, "never, queue-length or a number", |value| match value.as_str() {
        Some("never") => Some(Quota::Unlimited),
        Some("queue-length") => Some(Quota::QueueLength),
        _ => number(&value).map(Quota::Count),
    })
}

fn target(keys: &mut Keys) -> Checked<Target> {
    let (queue, exchange, key) =
        (keys.name("dest-queue")?, keys.short("dest-exchange")?, keys.short("dest-exchange-key")?);
    let (arguments, is_predeclared) = (keys.table("dest-queue-args")?, keys.flag("dest-predeclared")?);
    let drops_unroutable = keys.flag("dest-drop-unroutable")?;
    match queue {
        Some(_) if exchange.as_ref().is_some_and(|name| !name.is_empty()) => {
            invalid("give 'dest-queue' or 'dest-exchange', and not both")
        }
        Some(name) => Ok(Target::Queue(Queue { name, arguments: (!is_predeclared).then_some(arguments) })),
        None => Ok(Target::Exchange { exchange, key, drops_unroutable }),
    }
}

fn rewrite(keys: &mut Keys) -> Checked<Rewrite> {
    let adds_trail = keys.flag("dest-add-forward-headers")? | keys.flag("add-forward-headers")?;
    let given = keys.object("dest-publish-properties")?.into_iter().chain(keys.object("publish-properties")?);
    let properties = given.map(|(name, value)| match property(&name, &value) {
        Some(property) => Ok(property),
        None => invalid("'dest-publish-properties' has a property that is unknown, or has a wrong value"),
    });
    Ok(Rewrite {
        trail: adds_trail.then_some(Trail::Shovel),
        adds_timestamp: keys.flag("dest-add-timestamp-header")?,
        trusts_user_id: keys.flag("trust-user-id")?,
        properties: properties.collect::<Checked<_>>()?,
    })
}

fn property(name: &str, value: &Value) -> Option<(Property, Vec<u8>)> {
    let text = || Some(value.as_str().filter(|text| text.len() <= 255)?.as_bytes().to_vec());
    Some(match name {
        "delivery_mode" => (Property::DeliveryMode, vec![number(value).filter(|mode| (1..=2).contains(mode))? as u8]),
        "priority" => (Property::Priority, vec![number(value)?.try_into().ok()?]),
        "timestamp" => (Property::Timestamp, number(value)?.to_be_bytes().into()),
        "expiration" => (Property::Expiration, text().filter(|text| parse_expiration(text).is_some())?),
        _ => (TEXT_PROPERTIES.iter().find(|(known, _)| *known == name)?.1, text()?),
    })
}
