//! Routes that publish and get messages.

use super::call::{Call, done};
use super::problem::committed;
use super::{Problem, Reply, json};
use crate::input::{Integer, Object, Short};
use base64::prelude::{BASE64_STANDARD, Engine};
use lockstep_protocol::Name;
use lockstep_protocol::log::Outcome;
use lockstep_protocol::message::{Message, Past, Properties, Property};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use std::borrow::Cow;

/// A get stops at whichever of these limits it reaches first.
const GET_COUNT_MAX: i64 = 1000;
const GET_BYTES_MAX: usize = 64 << 20;

#[derive(Clone, Copy)]
enum Shape {
    Text,
    Table,
    /// A number of this many bytes.
    Number(usize),
}

const PROPERTIES: [(&str, Property, Shape); 13] = [
    ("content_type", Property::ContentType, Shape::Text),
    ("content_encoding", Property::ContentEncoding, Shape::Text),
    ("headers", Property::Headers, Shape::Table),
    ("delivery_mode", Property::DeliveryMode, Shape::Number(1)),
    ("priority", Property::Priority, Shape::Number(1)),
    ("correlation_id", Property::CorrelationId, Shape::Text),
    ("reply_to", Property::ReplyTo, Shape::Text),
    ("expiration", Property::Expiration, Shape::Text),
    ("message_id", Property::MessageId, Shape::Text),
    ("timestamp", Property::Timestamp, Shape::Number(8)),
    ("type", Property::Kind, Shape::Text),
    ("user_id", Property::UserId, Shape::Text),
    ("app_id", Property::AppId, Shape::Text),
];

#[derive(Deserialize)]
struct PublishKeys<'a> {
    #[serde(borrow)]
    payload: Cow<'a, str>,
    payload_encoding: Option<String>,
    routing_key: Short,
    properties: Option<Object>,
    properties_base64: Option<String>,
}

#[derive(Deserialize)]
struct GetKeys {
    count: Integer,
    ackmode: String,
    encoding: Option<String>,
    truncate: Option<Integer>,
}

pub(super) async fn publish(call: Call, body: Object) -> Reply {
    let (host, keys) = (call.host().await?, body.read::<PublishKeys>()?);
    let body = &match keys.payload_encoding.as_deref().unwrap_or("string") {
        "string" => keys.payload.as_bytes().into(),
        "base64" => BASE64_STANDARD.decode(&*keys.payload).map_err(|_| Problem::invalid("'payload' is not base64"))?,
        _ => return Err(Problem::invalid("'payload_encoding' has to be string or base64")),
    };
    let (exchange, routing_key) = (&call.exchange("name"), &keys.routing_key.0);
    let (given, exact) = (keys.properties.unwrap_or_default(), keys.properties_base64);
    let is_unedited = |bytes: &Vec<u8>| Properties::checked(bytes).is_ok_and(|it| properties_of(&it) == given.0);
    let exact = exact.and_then(|text| BASE64_STANDARD.decode(text).ok()).filter(is_unedited);
    let properties = &exact.map_or_else(|| parse_properties(&given), Ok)?;
    let message = Message { original: None, past: Past::None, exchange, routing_key, properties, body };
    let routed = committed(call.channel(host).await?.publish(&message)).await??;
    call.one(json!({ "routed": routed }))
}

pub(super) async fn get(call: Call, body: Object) -> Reply {
    let (host, keys) = (call.host().await?, body.read::<GetKeys>()?);
    let settlement = match &*keys.ackmode {
        "hold" => call.api.receipts.check_room().map(|()| None)?,
        mode => Some(settlement(mode)?),
    };
    let allows_text = match keys.encoding.as_deref().unwrap_or("auto") {
        encoding @ ("auto" | "base64") => encoding == "auto",
        _ => return Err(Problem::invalid("'encoding' has to be auto or base64")),
    };
    let shown_max = keys.truncate.and_then(|Integer(bytes)| bytes.try_into().ok()).unwrap_or(usize::MAX);
    let (mut channel, mut messages, mut bytes) = (call.channel(host).await?, Vec::new(), 0);
    while (messages.len() as i64) < keys.count.0.min(GET_COUNT_MAX)
        && bytes < GET_BYTES_MAX
        && let Some(got) = committed(channel.get(call.name("name"))).await??
    {
        bytes += got.stored.len();
        let facts = json!({ "redelivered": got.is_redelivered, "message_count": got.remaining });
        messages.push(json::joined(describe(&got.stored, allows_text, shown_max)?, facts));
    }
    match settlement {
        Some(settlement) => committed(channel.settle(settlement)).await??,
        None if messages.is_empty() => {}
        None => {
            let receipt = call.api.receipts.issue(call.caller.authenticated.user.clone(), channel).to_string();
            messages.iter_mut().for_each(|message| message["receipt"] = receipt.clone().into());
        }
    }
    Ok(axum::response::IntoResponse::into_response(axum::Json(messages)))
}

/// Settles all the messages that one `get` holds.
pub(super) async fn settle(call: Call, body: Object) -> Reply {
    let settlement = settlement(&body.require::<String>("ackmode")?)?;
    let mut channel = call.api.receipts.take(&call.caller.authenticated.user, &body.require::<String>("receipt")?)?;
    committed(channel.settle(settlement)).await??;
    done()
}

fn settlement(mode: &str) -> Reply<Outcome> {
    match mode {
        "ack_requeue_false" => Ok(Outcome::Ack),
        "ack_requeue_true" | "reject_requeue_true" => Ok(Outcome::Requeue),
        "reject_requeue_false" => Ok(Outcome::Discard),
        "release" => Ok(Outcome::Release),
        _ => Err(Problem::invalid("'ackmode' has to be ack_requeue_ or reject_requeue_, and then true or false")),
    }
}

pub(super) fn describe(stored: &[u8], allows_text: bool, shown_max: usize) -> Reply<Value> {
    let message = Message::parse(stored).map_err(lockstep_protocol::Fault::from)?;
    let (payload, encoding) = match std::str::from_utf8(message.body) {
        Ok(text) if allows_text => (text[..text.floor_char_boundary(shown_max)].into(), "string"),
        _ => (BASE64_STANDARD.encode(&message.body[..shown_max.min(message.body.len())]), "base64"),
    };
    let properties = Object(properties_of(&message.parsed_properties()));
    // JSON has no type for a header's bytes, timestamp or decimal, nor for the width of a number.
    let is_exact = parse_properties(&properties).is_ok_and(|bytes| bytes == message.properties);
    Ok(json::without_nulls(json!({
        "exchange": Name::from(message.exchange).to_text(),
        "routing_key": Name::from(message.routing_key).to_text(),
        "properties": properties.0,
        "properties_base64": (!is_exact).then(|| BASE64_STANDARD.encode(message.properties)),
        "payload": payload,
        "payload_encoding": encoding,
        "payload_bytes": message.body.len(),
    })))
}

fn properties_of(parsed: &Properties) -> Map<String, Value> {
    let properties = PROPERTIES.into_iter().filter_map(|(name, property, shape)| {
        let value: Value = match (parsed.get(property)?, shape) {
            (bytes, Shape::Text) => Name::from(bytes).to_text().into(),
            (_, Shape::Table) => json::of_table(parsed.headers()),
            (bytes, Shape::Number(_)) => bytes.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)).into(),
        };
        Some((name.into(), value))
    });
    properties.collect()
}

pub(super) fn parse_properties(fields: &Object) -> Reply<Vec<u8>> {
    let is_known = |key: &str| key == "cluster_id" || PROPERTIES.iter().any(|(name, ..)| *name == key);
    if let Some(key) = fields.0.keys().find(|key| !is_known(key)) {
        return Err(Problem::invalid(format!("there is no property {key:?}; a header goes under 'headers'")));
    }
    let mut values = Vec::new();
    for (name, property, shape) in PROPERTIES {
        if fields.0.get(name).is_none_or(Value::is_null) {
            continue;
        }
        let bytes = match shape {
            Shape::Text => fields.require::<Short>(name)?.0.to_vec(),
            Shape::Table => fields.require::<Object>(name)?.into_table(name)?.view().as_bytes().to_vec(),
            Shape::Number(bytes) => match fields.require::<Integer>(name)?.0 {
                number if number >= 0 && (bytes == 8 || number <= 255) => number.to_be_bytes()[8 - bytes..].to_vec(),
                _ => return Err(Problem::invalid(format!("'{name}' is out of range"))),
            },
        };
        values.push((property, bytes));
    }
    Ok(values.iter().fold(Properties::default(), |all, (property, bytes)| all.with(*property, Some(bytes))).to_bytes())
}
