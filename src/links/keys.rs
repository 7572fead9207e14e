//! The keys and the forms of value that all links' parameters share. No error quotes a value, which may be a secret.

use super::plan::Pace;
use crate::client::{NO_VERIFICATION, Uri};
use crate::input::{Invalid, Object, lenient};
use lockstep_actors::plugin::{Objection, Parameter};
use lockstep_protocol::Name;
use lockstep_protocol::message::Table;
use serde::Deserialize;
use serde_json::{Map, Value};
use std::time::Duration;

const URIS_MAX: usize = 32;
const TABLE_BYTES_MAX: usize = 16 << 10;

pub(super) type Checked<T> = Result<T, Objection>;

pub(super) fn invalid<T>(cause: impl Into<String>) -> Checked<T> {
    Err(Objection::Invalid(cause.into()))
}

impl From<Invalid> for Objection {
    fn from(Invalid(cause): Invalid) -> Self {
        Self::Invalid(cause)
    }
}

pub(super) fn object_of(parameter: &Parameter) -> Checked<Object> {
    serde_json::from_str(&parameter.json).map(Object).or_else(|_| invalid("the value has to be a JSON object"))
}

/// Refuses a key that is neither `known` nor among those of RabbitMQ that are `ignored` here.
pub(super) fn refuse_unknown(object: &Object, known: &[&[&str]], ignored: &[&str]) -> Checked<()> {
    let known = known.concat();
    let mut keys = object.0.keys().map(String::as_str);
    let Some(key) = keys.find(|key| !known.contains(key) && !ignored.contains(key)) else { return Ok(()) };
    let advice = crate::text::closest(key, known.into_iter()).map(|best| format!("; did you mean '{best}'?"));
    // A URI in the place of a key is not repeated.
    let shown = if key.contains(['@', ':']) { "…" } else { &key[..key.floor_char_boundary(64)] };
    invalid(format!("there is no key '{}'{}", Name::from(shown), advice.unwrap_or_default()))
}

pub(super) fn one_of(key: &str, given: Option<String>, words: &[&'static str]) -> Checked<Option<&'static str>> {
    match given.map(|given| words.iter().copied().find(|word| *word == given)) {
        Some(None) => invalid(format!("'{key}' has to be one of {}", words.join(", "))),
        found => Ok(found.flatten()),
    }
}

/// Reads a whole number, which forms send as a string.
pub(super) fn number(value: &Value) -> Option<u64> {
    let whole = crate::json::whole_number(value).and_then(|it| it.try_into().ok());
    whole.or(value.as_u64()).or_else(|| value.as_str()?.trim().parse().ok())
}

/// A [`number`] within bounds.
pub(super) struct Number<const MIN: u64, const MAX: u64>(pub u64);

impl<'de, const MIN: u64, const MAX: u64> Deserialize<'de> for Number<MIN, MAX> {
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let found = number(&Value::deserialize(input)?).filter(|number| (MIN..=MAX).contains(number));
        found.map(Self).ok_or_else(|| serde::de::Error::custom(format!("expected a whole number from {MIN} to {MAX}")))
    }
}

/// An object inside a parameter. RabbitMQ writes an empty one as an empty list.
#[derive(Default)]
pub(super) struct Nested(pub Map<String, Value>);

lenient!(Nested, "an object", |value| match value {
    Value::Object(fields) => Some(Self(fields)),
    list => list.as_array()?.is_empty().then(Self::default),
});

impl Nested {
    pub fn into_arguments(self, key: &str) -> Checked<Table> {
        Ok(crate::json::as_arguments(Object(self.0).into_table_within(key, TABLE_BYTES_MAX)?.view()))
    }
}

struct UriList(Vec<String>);

lenient!(UriList, format!("a URI, or a list of 1 to {URIS_MAX}"), |value| match value {
    Value::String(one) => Some(Self(vec![one])),
    list => Vec::deserialize(list).ok().filter(|list| (1..=URIS_MAX).contains(&list.len())).map(Self),
});

pub(super) fn uris(object: &Object, key: &str, parameter: &Parameter) -> Checked<Vec<Uri>> {
    let parse = |text: &String| {
        let uri = Uri::parse(text).or_else(|cause| invalid(format!("'{key}': {cause}")))?;
        let tls = uri.tls.clone().unwrap_or_default();
        if uri.address.is_none() && uri.tls.is_some() {
            invalid(format!("'{key}': amqps:// needs a host"))
        } else if !parameter.is_privileged && [tls.authority, tls.certificate, tls.key].iter().any(Option::is_some) {
            invalid(format!("'{key}': only an administrator's link may read files"))
        } else if tls.asks_not_to_verify {
            Err(Objection::Unsupported(format!("'{key}': {NO_VERIFICATION}")))
        } else if uri.address.is_none() && uri.login.is_some() {
            let cause = "with no host a link acts as the user who set it; leave the login out";
            Err(Objection::Unsupported(format!("'{key}': {cause}")))
        } else if uri.address.is_none() && uri.hostname.is_some() {
            invalid(format!("'{key}': with no host, name the virtual host in the path and leave 'hostname' out"))
        } else {
            Ok(uri)
        }
    };
    object.require::<UriList>(key)?.0.iter().map(parse).collect()
}

pub(super) type Prefetch = Option<Number<0, 65_535>>;

/// The keys that every kind of link has. The prefetch is not among them, since its key differs.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) struct PaceKeys {
    ack_batch_size: Option<Number<1, 65_535>>,
    reconnect_delay: Option<Number<0, 86_400>>,
    ack_mode: Option<String>,
}

pub(super) fn pace(object: &Object, prefetch: Prefetch) -> Checked<Pace> {
    let keys: PaceKeys = object.read()?;
    let prefetch = prefetch.map_or(1000, |Number(count)| if count == 0 { u16::MAX } else { count as u16 });
    let ack_batch = keys.ack_batch_size.map_or(u64::from(prefetch).div_ceil(10), |size| size.0);
    let delay = keys.reconnect_delay.map_or(5, |seconds| seconds.0.max(1));
    // The weaker modes would gain nothing here, so they are given the strongest.
    one_of("ack-mode", keys.ack_mode, &["on-confirm", "on-publish", "no-ack"])?;
    Ok(Pace { prefetch, ack_batch, reconnect_delay_max: Duration::from_secs(delay) })
}
