//! Reading a parameter's keys. No complaint quotes a value, which may be a secret.

use super::plan::Pace;
use crate::client::{NO_VERIFICATION, Uri};
use lockstep_actors::plugin::{Objection, Parameter};
use lockstep_protocol::Name;
use lockstep_protocol::message::Table;
use serde_json::{Map, Value};
use std::ops::RangeInclusive;
use std::time::Duration;

const URIS_MAX: usize = 32;
const TABLE_BYTES_MAX: usize = 16 << 10;

pub(super) type Checked<T> = Result<T, Objection>;

pub(super) struct Keys {
    fields: Map<String, Value>,
    asked: Vec<&'static str>,
    is_privileged: bool,
}

pub(super) fn invalid<T>(cause: impl Into<String>) -> Checked<T> {
    Err(Objection::Invalid(cause.into()))
}

impl Keys {
    pub fn of(parameter: &Parameter) -> Checked<Self> {
        Self::new(serde_json::from_str(&parameter.json).unwrap_or_default(), parameter.is_privileged)
    }

    pub fn new(value: Value, is_privileged: bool) -> Checked<Self> {
        let Value::Object(fields) = value else { return invalid("the value has to be a JSON object") };
        Ok(Self { fields, asked: Vec::new(), is_privileged })
    }

    /// Null counts as absent.
    pub fn read<T>(
        &mut self,
        key: &'static str,
        expected: &str,
        read: impl FnOnce(Value) -> Option<T>,
    ) -> Checked<Option<T>> {
        self.asked.push(key);
        match self.fields.remove(key).filter(|value| !value.is_null()).map(read) {
            Some(None) => invalid(format!("'{key}' has to be {expected}")),
            found => Ok(found.flatten()),
        }
    }

    /// It may be empty.
    pub fn short(&mut self, key: &'static str) -> Checked<Option<Name>> {
        self.read(key, "a string of up to 255 bytes", |value| {
            value.as_str().map(Name::from_text).filter(|name| name.len() <= 255)
        })
    }

    pub fn name(&mut self, key: &'static str) -> Checked<Option<Name>> {
        Ok(self.short(key)?.filter(|name| !name.is_empty()))
    }

    pub fn required_name(&mut self, key: &'static str) -> Checked<Name> {
        self.name(key)?.map_or_else(|| self.missing(key), Ok)
    }

    pub fn flag(&mut self, key: &'static str) -> Checked<bool> {
        Ok(self.read(key, "true or false", |it| it.as_bool().or_else(|| it.as_str()?.parse().ok()))?.unwrap_or(false))
    }

    pub fn number(&mut self, key: &'static str, range: RangeInclusive<u64>) -> Checked<Option<u64>> {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        self.read(key, &expected, |value| number(&value).filter(|number| range.contains(number)))
    }

    pub fn word(&mut self, key: &'static str, words: &[&'static str]) -> Checked<Option<&'static str>> {
        self.read(key, &format!("one of {}", words.join(", ")), |value| {
            words.iter().copied().find(|word| value == *word)
        })
    }

    /// RabbitMQ writes an empty object as an empty list.
    pub fn object(&mut self, key: &'static str) -> Checked<Map<String, Value>> {
        let read = |value: Value| value.as_object().cloned().or_else(|| value.as_array()?.is_empty().then(Map::new));
        Ok(self.read(key, "an object", read)?.unwrap_or_default())
    }

    pub fn table(&mut self, key: &'static str) -> Checked<Table> {
        match crate::json::to_table(self.object(key)?) {
            Ok(table) if table.view().as_bytes().len() <= TABLE_BYTES_MAX => {
                Ok(crate::json::as_arguments(table.view()))
            }
            Ok(_) => invalid(format!("'{key}' is larger than the limit of {TABLE_BYTES_MAX} bytes")),
            Err(error) => invalid(format!("'{key}': {error}")),
        }
    }

    pub fn uris(&mut self, key: &'static str) -> Checked<Vec<Uri>> {
        let texts = self.read(key, &format!("a URI, or a list of 1 to {URIS_MAX}"), |value| {
            let list = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
            let texts: Vec<_> = list.iter().map(|uri| uri.as_str().map(String::from)).collect::<Option<_>>()?;
            Some(texts).filter(|texts| (1..=URIS_MAX).contains(&texts.len()))
        })?;
        let Some(texts) = texts else { return self.missing(key) };
        texts.iter().map(|text| self.uri(key, text)).collect()
    }

    fn uri(&self, key: &str, text: &str) -> Checked<Uri> {
        let uri = Uri::parse(text).or_else(|cause| invalid(format!("'{key}': {cause}")))?;
        let tls = uri.tls.clone().unwrap_or_default();
        if uri.address.is_none() && uri.tls.is_some() {
            invalid(format!("'{key}': amqps:// needs a host"))
        } else if !self.is_privileged && [tls.authority, tls.certificate, tls.key].iter().any(Option::is_some) {
            invalid(format!("'{key}': only an administrator's link may read files"))
        } else if tls.asks_not_to_verify {
            Err(Objection::Unsupported(format!("'{key}': {NO_VERIFICATION}")))
        } else if uri.address.is_none() && uri.login.is_some() {
            Err(Objection::Unsupported(format!(
                "'{key}': with no host a link acts as the user who set it; leave the login out"
            )))
        } else {
            Ok(uri)
        }
    }

    /// What all kinds of link have. `prefetch_keys` are the names that the prefetch goes by.
    pub fn pace(&mut self, prefetch_keys: &[&'static str]) -> Checked<Pace> {
        let mut prefetch = None;
        for key in prefetch_keys {
            prefetch = prefetch.or(self.number(key, 0..=u16::MAX.into())?);
        }
        let prefetch = prefetch.map_or(1000, |count| if count == 0 { u16::MAX } else { count as u16 });
        let ack_batch = self.number("ack-batch-size", 1..=u16::MAX.into())?.unwrap_or(u64::from(prefetch).div_ceil(10));
        let delay = self.number("reconnect-delay", 0..=86_400)?.unwrap_or(5).max(1);
        // The weaker modes would gain nothing here, so they are given the strongest.
        self.word("ack-mode", &["on-confirm", "on-publish", "no-ack"])?;
        Ok(Pace { prefetch, ack_batch, reconnect_delay_max: Duration::from_secs(delay) })
    }

    /// For those that RabbitMQ has, and that mean nothing here.
    pub fn ignore(&mut self, keys: &[&str]) {
        keys.iter().for_each(|key| drop(self.fields.remove(*key)));
    }

    /// Refuses a key that has not been asked for.
    pub fn finish(self) -> Checked<()> {
        let Some(key) = self.fields.keys().next() else { return Ok(()) };
        let advice = crate::text::closest(key, self.asked.into_iter()).map(|best| format!("; did you mean '{best}'?"));
        // A URI in the place of a key is not repeated.
        let shown = if key.contains(['@', ':']) { "…" } else { &key[..key.floor_char_boundary(64)] };
        invalid(format!("there is no key '{}'{}", Name::from(shown), advice.unwrap_or_default()))
    }

    fn missing<T>(&self, key: &str) -> Checked<T> {
        invalid(format!("'{key}' is missing"))
    }
}

/// Forms send it as a string.
pub(super) fn number(value: &Value) -> Option<u64> {
    crate::json::whole_number(value)
        .and_then(|it| it.try_into().ok())
        .or(value.as_u64())
        .or_else(|| value.as_str()?.trim().parse().ok())
}
