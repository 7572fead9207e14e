//! A JSON object in a request. No complaint quotes a value, which may be a secret.

use super::stalls::STALL_TIMEOUT;
use super::{Api, Problem, Reply, json};
use axum::body::{Body, Bytes};
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use http_body_util::BodyExt;
use lockstep_protocol::Name;
use lockstep_protocol::message::Table;
use serde_json::{Map, Value};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Beside a message that is published.
const BODY_BYTES_MAX: usize = 1 << 20;

/// The same as in a frame.
const TABLE_BYTES_MAX: usize = 127 << 10;

const BYTES_PER_SECOND_MIN: usize = 16 << 10;

const TAGS_MAX: usize = 32;

#[derive(Clone, Default)]
pub(crate) struct Fields(pub Map<String, Value>);

impl FromRequest<Arc<Api>> for Fields {
    type Rejection = Problem;

    async fn from_request(request: Request, api: &Arc<Api>) -> Reply<Self> {
        // In base64, or with a share of its characters escaped.
        let message_bytes = 2 * api.operator.settings().message_bytes_max;
        let limit = BODY_BYTES_MAX + if request.uri().path().ends_with("/publish") { message_bytes } else { 0 };
        let bytes = read_body(request.into_body(), limit).await?;
        if bytes.is_empty() { Ok(Self::default()) } else { Self::parse(bytes) }
    }
}

pub(super) async fn read_body(mut body: Body, bytes_max: usize) -> Reply<Vec<u8>> {
    let (mut bytes, began) = (Vec::new(), Instant::now());
    while let Some(piece) = next_piece(&mut body).await? {
        if began.elapsed() > STALL_TIMEOUT + Duration::from_secs((bytes.len() / BYTES_PER_SECOND_MIN) as u64) {
            return Err(Problem::invalid("the body comes too slowly"));
        }
        if bytes.len() + piece.len() > bytes_max {
            let reason = format!("the body is larger than the limit of {bytes_max} bytes");
            return Err(Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "bad_request", reason));
        }
        bytes.extend_from_slice(&piece);
    }
    Ok(bytes)
}

pub(super) async fn next_piece(body: &mut Body) -> Reply<Option<Bytes>> {
    match tokio::time::timeout(STALL_TIMEOUT, body.frame()).await {
        Ok(None) => Ok(None),
        Ok(Some(Ok(frame))) => Ok(Some(frame.into_data().unwrap_or_default())),
        _ => Err(Problem::invalid("the body stopped short")),
    }
}

impl Fields {
    pub fn parse(bytes: Vec<u8>) -> Reply<Self> {
        let text = crate::text::decode(&bytes).map_err(Problem::invalid)?;
        match serde_json::from_str(&text) {
            Ok(value) => Self::of(value),
            Err(error) => {
                Err(Problem::invalid(format!("it is not JSON: {error}{}", crate::text::hint(&text, error.line()))))
            }
        }
    }

    pub fn of(value: Value) -> Reply<Self> {
        if let Value::Object(fields) = value {
            Ok(Self(fields))
        } else {
            Err(Problem::invalid("it has to be a JSON object"))
        }
    }

    /// Null counts as absent.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    fn read<'a, T>(&'a self, key: &str, expected: &str, read: impl FnOnce(&'a Value) -> Option<T>) -> Reply<Option<T>> {
        self.get(key)
            .map(|value| read(value).ok_or_else(|| Problem::invalid(format!("'{key}' has to be {expected}"))))
            .transpose()
    }

    pub fn text(&self, key: &str) -> Reply<Option<&str>> {
        self.read(key, "a string", Value::as_str)
    }

    pub fn required_text(&self, key: &str) -> Reply<&str> {
        required(key, self.text(key)?)
    }

    pub fn short(&self, key: &str) -> Reply<Option<Name>> {
        self.read(key, "a string of up to 255 bytes", |value| {
            value.as_str().map(Name::from_text).filter(|name| name.len() <= 255)
        })
    }

    pub fn name(&self, key: &str) -> Reply<Name> {
        required(key, self.short(key)?.filter(|name| !name.is_empty()))
    }

    /// Some tools send it as a string.
    pub fn flag(&self, key: &str) -> Reply<Option<bool>> {
        self.read(key, "true or false", |value| value.as_bool().or_else(|| value.as_str()?.parse().ok()))
    }

    pub fn integer(&self, key: &str) -> Reply<Option<i64>> {
        self.read(key, "an integer", |value| json::whole_number(value).or_else(|| value.as_str()?.parse().ok()))
    }

    /// RabbitMQ writes some objects, and all empty ones, as lists of pairs.
    pub fn object(&self, key: &str) -> Reply<Self> {
        let pair = |pair: &Value| match pair.as_array()?.as_slice() {
            [Value::String(name), value] => Some((name.clone(), value.clone())),
            _ => None,
        };
        let read = |value: &Value| value.as_object().cloned().or_else(|| value.as_array()?.iter().map(pair).collect());
        Ok(Self(self.read(key, "an object", read)?.unwrap_or_default()))
    }

    pub fn table(&self, key: &str) -> Reply<Table> {
        let table =
            json::to_table(self.object(key)?.0).map_err(|error| Problem::invalid(format!("'{key}': {error}")))?;
        match table.view().as_bytes().len() {
            ..=TABLE_BYTES_MAX => Ok(table),
            _ => Err(Problem::invalid(format!("'{key}' is larger than the limit of {TABLE_BYTES_MAX} bytes"))),
        }
    }

    pub fn arguments(&self, key: &str) -> Reply<Table> {
        Ok(json::as_arguments(self.table(key)?.view()))
    }

    /// The arguments of a queue or the keys of a policy, where no number has a fraction.
    pub fn settings(&self, key: &str) -> Reply<Table> {
        let whole = |(name, value): (String, Value)| (name, json::whole_number(&value).map_or(value, Value::from));
        let settings = Value::from_iter(self.object(key)?.0.into_iter().map(whole));
        Self(Map::from_iter([(key.into(), settings)])).arguments(key)
    }

    /// A list, or one string with commas.
    pub fn tags(&self) -> Reply<Option<Vec<String>>> {
        self.read("tags", &format!("up to {TAGS_MAX} strings of up to 255 bytes"), |value| {
            let tags: Vec<_> = match value {
                Value::String(text) => text.split(',').collect(),
                list => list.as_array()?.iter().map(Value::as_str).collect::<Option<_>>()?,
            };
            let tags: Vec<_> =
                tags.into_iter().map(str::trim).filter(|tag| !tag.is_empty()).map(String::from).collect();
            (tags.len() <= TAGS_MAX && tags.iter().all(|tag| tag.len() <= 255)).then_some(tags)
        })
    }
}

pub(super) fn required<T>(key: &str, value: Option<T>) -> Reply<T> {
    value.ok_or_else(|| Problem::invalid(format!("'{key}' is missing")))
}
