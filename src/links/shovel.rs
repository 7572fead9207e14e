//! Parsing a shovel's parameter into a plan.

use super::keys::{self, Checked, Nested, PaceKeys, Prefetch, invalid, number, one_of};
use super::plan::{Id, Intake, Kind, Plan, Queue, Rewrite, Source, Target, Trail, name_at_source};
use crate::input::{Flag, Short, keys_of, lenient};
use lockstep_actors::plugin::Parameter;
use lockstep_protocol::log::{Quota, Selector};
use lockstep_protocol::message::{Property, parse_expiration};
use serde::Deserialize;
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

/// RabbitMQ's keys that mean nothing here.
const IGNORED_KEYS: [&str; 3] = ["internal", "internal_owner", "src-consumer-name"];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct SourceKeys {
    src_queue: Short,
    src_exchange: Short,
    src_address: Short,
    src_exchange_key: Short,
    src_queue_args: Nested,
    src_predeclared: Flag,
    src_consumer_args: Nested,
    src_delete_after: Option<DeleteAfter>,
    delete_after: Option<DeleteAfter>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct TargetKeys {
    dest_queue: Short,
    dest_address: Short,
    dest_exchange: Option<Short>,
    dest_exchange_key: Option<Short>,
    dest_queue_args: Nested,
    dest_predeclared: Flag,
    dest_drop_unroutable: Flag,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct RewriteKeys {
    dest_add_forward_headers: Flag,
    add_forward_headers: Flag,
    dest_publish_properties: Nested,
    publish_properties: Nested,
    dest_properties: Nested,
    dest_application_properties: Nested,
    dest_message_annotations: Nested,
    dest_add_timestamp_header: Flag,
    trust_user_id: Flag,
}

struct DeleteAfter(Quota);

lenient!(DeleteAfter, "never, queue-length or a number", |value| match value.as_str() {
    Some("never") => Some(Self(Quota::Unlimited)),
    Some("queue-length") => Some(Self(Quota::QueueLength)),
    _ => number(&value).map(Quota::Count).map(Self),
});

pub(super) fn plan(parameter: &Parameter, cluster_id: &str) -> Checked<Plan> {
    let object = keys::object_of(parameter)?;
    for end in ["src", "dest"] {
        let [protocol, address] = ["protocol", "address"].map(|key| format!("{end}-{key}"));
        let is_amqp10 = one_of(&protocol, object.get(&protocol)?, &["amqp091", "local", "amqp10"])? == Some("amqp10");
        if is_amqp10 != object.get::<Short>(&address)?.and_then(Short::non_empty).is_some() {
            return invalid(format!("give '{address}' if '{protocol}' is amqp10, and only then"));
        }
    }
    let own = ["src-protocol", "dest-protocol", "src-uri", "dest-uri", "src-prefetch-count", "prefetch-count"];
    let known =
        [&own[..], keys_of::<SourceKeys>(), keys_of::<TargetKeys>(), keys_of::<RewriteKeys>(), keys_of::<PaceKeys>()];
    // A misspelt key also makes the right one missing, and is the better clue.
    keys::refuse_unknown(&object, &known, &IGNORED_KEYS)?;
    let prefetch: Prefetch = object.get("src-prefetch-count")?.or(object.get("prefetch-count")?);
    let (target, pace, rewrite) = (target(object.read()?)?, keys::pace(&object, prefetch)?, rewrite(object.read()?)?);
    let source_uris = keys::uris(&object, "src-uri", parameter)?;
    let source = source(object.read()?, parameter, cluster_id)?;
    let destination_uris = keys::uris(&object, "dest-uri", parameter)?;
    let is_own_source = matches!(&target, Target::Queue(queue) if queue.name == source.queue.name);
    if is_own_source && source_uris == destination_uris && source.quota == Quota::Unlimited {
        return invalid("it would move a queue's messages into the same queue for ever");
    }
    let (id, parameter) = (Id::of(Kind::Shovel, parameter), parameter.clone());
    Ok(Plan { id, parameter, source_uris, source, destination_uris, target, pace, rewrite })
}

fn source(keys: SourceKeys, parameter: &Parameter, cluster_id: &str) -> Checked<Source> {
    let arguments = keys.src_queue_args.into_arguments("src-queue-args")?;
    let quota = keys.src_delete_after.or(keys.delete_after).map_or(Quota::Unlimited, |given| given.0);
    // A shovel that declared an empty queue under a mistyped name would report that it had moved the backlog.
    let may_declare = !keys.src_predeclared.0 && quota == Quota::Unlimited;
    let (address, consumer_arguments) =
        (keys.src_address.non_empty(), keys.src_consumer_args.into_arguments("src-consumer-args")?);
    let is_address = address.is_some();
    let selector = Selector::of_consumer(consumer_arguments.view())
        .or_else(|it| invalid(format!("'src-consumer-args': {}", it.text)))?;
    if quota == Quota::QueueLength && (is_address || selector.is_some()) {
        return invalid("'queue-length' cannot be known of an address, or with a selector; give a number");
    } else if selector.is_some() && keys.src_queue.0.is_empty() {
        return invalid("'src-consumer-args' has a selector, which needs a 'src-queue' to leave the other messages in");
    } else if address.as_ref().is_some_and(|it| it.starts_with(b"topic://") && !it.windows(2).any(|it| it == b"::")) {
        return invalid(
            "a topic keeps nothing while the shovel is away; give a queue on it, as in 'topic://TOPIC::QUEUE'",
        );
    }
    let (queue, intake) = match (keys.src_queue.non_empty(), keys.src_exchange.non_empty(), address) {
        (Some(name), None, None) => (Queue { name, arguments: may_declare.then_some(arguments) }, None),
        (None, None, Some(name)) => (Queue { name, arguments: None }, None),
        (None, Some(exchange), None) => {
            let name = name_at_source("shovel", cluster_id, &parameter.virtual_host, &parameter.name);
            let arguments = match arguments.get("x-expires") {
                Some(_) => arguments,
                None => arguments.with_integer("x-expires", OWN_QUEUE_EXPIRY_MILLIS),
            };
            (Queue { name, arguments: Some(arguments) }, Some(Intake::Key { exchange, key: keys.src_exchange_key.0 }))
        }
        _ => return invalid("give either 'src-queue' or 'src-exchange', or for AMQP 1.0 'src-address'"),
    };
    Ok(Source { queue, consumer_arguments, quota, intake, is_address })
}

fn target(keys: TargetKeys) -> Checked<Target> {
    let [exchange, key] = [keys.dest_exchange, keys.dest_exchange_key].map(|given| given.map(|Short(name)| name));
    let arguments = keys.dest_queue_args.into_arguments("dest-queue-args")?;
    match keys.dest_queue.non_empty() {
        ref queue if let Some(address) = keys.dest_address.non_empty() => {
            match queue.as_ref().or(exchange.as_ref()).is_some_and(|it| !it.is_empty()) {
                true => invalid("give 'dest-address' alone, without a queue or an exchange"),
                false => Ok(Target::Address(address)),
            }
        }
        Some(_) if exchange.as_ref().is_some_and(|name| !name.is_empty()) => {
            invalid("give 'dest-queue' or 'dest-exchange', and not both")
        }
        Some(name) => Ok(Target::Queue(Queue { name, arguments: (!keys.dest_predeclared.0).then_some(arguments) })),
        None => Ok(Target::Exchange { exchange, key, drops_unroutable: keys.dest_drop_unroutable.0 }),
    }
}

fn rewrite(keys: RewriteKeys) -> Checked<Rewrite> {
    let adds_trail = keys.dest_add_forward_headers.0 || keys.add_forward_headers.0;
    let given =
        keys.dest_publish_properties.0.into_iter().chain(keys.publish_properties.0).chain(keys.dest_properties.0);
    let annotations = keys.dest_message_annotations.into_arguments("dest-message-annotations")?;
    if !annotations.view().iter().all(|(name, _)| name.starts_with(b"x-")) {
        return invalid("'dest-message-annotations' has a name that does not begin with x-");
    }
    let headers = keys.dest_application_properties.into_arguments("dest-application-properties")?;
    let properties = given.map(|(name, value)| match property(&name, &value) {
        Some(property) => Ok(property),
        None => invalid("'dest-publish-properties' has a property that is unknown, or has a wrong value"),
    });
    Ok(Rewrite {
        trail: adds_trail.then_some(Trail::Shovel),
        adds_timestamp: keys.dest_add_timestamp_header.0,
        trusts_user_id: keys.trust_user_id.0,
        headers: headers.view().iter().chain(annotations.view().iter()).collect(),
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
