//! Reading the JSON objects that users give, in requests, definitions files and link parameters, into serde types.
//!
//! Null counts as absent. A refusal names the key and never quotes the value, which may be a secret.

use crate::{json, text};
use lockstep_protocol::Name;
use lockstep_protocol::message::Table;
use serde::de::value::MapDeserializer;
use serde::de::{Deserialize, Deserializer, Error, Visitor};
use serde_json::{Map, Value};

/// The largest table in a request, which is the same as in a frame.
const TABLE_BYTES_MAX: usize = 127 << 10;

/// Why the input is refused.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Invalid(pub String);

impl Invalid {
    pub fn missing(key: &str) -> Self {
        Self(format!("'{key}' is missing"))
    }

    /// Keeps only the end of serde's message, which says what was expected. The rest may quote the value.
    fn at(key: &str, error: &serde_json::Error) -> Self {
        match error.to_string().as_str() {
            message if let Some(key) = message.strip_prefix("missing field ") => Self::missing(key.trim_matches('`')),
            message if let Some((_, what)) = message.rsplit_once("expected ") => {
                Self(format!("'{key}' has to be {what}"))
            }
            _ => Self(format!("'{key}' has a wrong value")),
        }
    }
}

/// Implements `Deserialize` for a type with several JSON forms, given their description and a function to read them.
macro_rules! lenient {
    ($type:ty, $expected:expr, $read:expr) => {
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                let read: fn(serde_json::Value) -> Option<Self> = $read;
                let value = read(serde::Deserialize::deserialize(input)?);
                value.ok_or_else(|| serde::de::Error::custom(format!("expected {}", $expected)))
            }
        }
    };
}
pub(crate) use lenient;

/// A JSON object. Inside another it may also be a list of pairs, as RabbitMQ writes some objects and all empty ones.
#[derive(Clone, Default)]
pub(crate) struct Object(pub Map<String, Value>);

lenient!(Object, "an object", |value| match value {
    Value::Object(fields) => Some(Self(fields)),
    pairs => serde_json::from_value::<Vec<(String, Value)>>(pairs).ok().map(Map::from_iter).map(Self),
});

/// A boolean, which some tools send as a string.
#[derive(Default, PartialEq)]
pub(crate) struct Flag(pub bool);

lenient!(Flag, "true or false", |value| value.as_bool().or_else(|| value.as_str()?.parse().ok()).map(Self));

/// An integer, which some tools send as a string or with a fraction of zero.
#[derive(Default)]
pub(crate) struct Integer(pub i64);

lenient!(Integer, "an integer", |value| json::whole_number(&value).or_else(|| value.as_str()?.parse().ok()).map(Self));

/// An AMQP short string, such as a name or a routing key.
#[derive(Default)]
pub(crate) struct Short(pub Name);

lenient!(Short, "a string of up to 255 bytes", |value| {
    value.as_str().map(Name::from_text).filter(|name| name.len() <= 255).map(Self)
});

impl Short {
    pub fn non_empty(self) -> Option<Name> {
        Some(self.0).filter(|name| !name.is_empty())
    }
}

impl Object {
    pub fn parse(bytes: &[u8]) -> Result<Self, Invalid> {
        let text = text::decode(bytes).map_err(|cause| Invalid(cause.into()))?;
        let not_json = |error: serde_json::Error| format!("it is not JSON: {error}{}", text::hint(&text, error.line()));
        Self::of(serde_json::from_str(&text).map_err(not_json).map_err(Invalid)?)
    }

    pub fn of(value: Value) -> Result<Self, Invalid> {
        let Value::Object(fields) = value else { return Err(Invalid("it has to be a JSON object".into())) };
        Ok(Self(fields))
    }

    /// Reads the keys that the struct `T` has, and ignores the others.
    pub fn read<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Invalid> {
        let given = self.0.iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| (key.as_str(), value));
        serde_path_to_error::deserialize(MapDeserializer::new(given))
            .map_err(|error| Invalid::at(&error.path().to_string(), error.inner()))
    }

    /// Reads a single key.
    pub fn get<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Result<Option<T>, Invalid> {
        self.0.get(key).map_or(Ok(None), Option::deserialize).map_err(|error| Invalid::at(key, &error))
    }

    pub fn require<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Result<T, Invalid> {
        self.get(key)?.ok_or_else(|| Invalid::missing(key))
    }

    /// Reads a required name, which must not be empty.
    pub fn name(&self, key: &str) -> Result<Name, Invalid> {
        self.require::<Short>(key)?.non_empty().ok_or_else(|| Invalid::missing(key))
    }

    /// Converts the object, which was found under `key`, to an AMQP table.
    pub fn into_table(self, key: &str) -> Result<Table, Invalid> {
        self.into_table_within(key, TABLE_BYTES_MAX)
    }

    pub fn into_table_within(self, key: &str, bytes_max: usize) -> Result<Table, Invalid> {
        match json::to_table(self.0) {
            Ok(table) if table.view().as_bytes().len() <= bytes_max => Ok(table),
            Ok(_) => Err(Invalid(format!("'{key}' is larger than the limit of {bytes_max} bytes"))),
            Err(error) => Err(Invalid(format!("'{key}': {error}"))),
        }
    }

    pub fn into_arguments(self) -> Result<Table, Invalid> {
        Ok(json::as_arguments(self.into_table("arguments")?.view()))
    }

    /// Converts a queue's arguments or a policy's definition, in which a number such as 1.0 is an integer.
    pub fn into_settings(self, key: &str) -> Result<Table, Invalid> {
        let whole = |(name, value): (String, Value)| (name, json::whole_number(&value).map_or(value, Value::from));
        Ok(json::as_arguments(Self(self.0.into_iter().map(whole).collect()).into_table(key)?.view()))
    }
}

/// Returns the keys that the struct `T` reads.
pub(crate) fn keys_of<'de, T: Deserialize<'de>>() -> &'static [&'static str] {
    let mut keys = &[][..];
    let _ = T::deserialize(KeyRecorder(&mut keys));
    keys
}

/// A deserializer with no input, which only records the keys that it is asked for.
struct KeyRecorder<'a>(&'a mut Keys);

type Keys = &'static [&'static str];

impl<'de> Deserializer<'de> for KeyRecorder<'_> {
    type Error = serde_json::Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> serde_json::Result<V::Value> {
        Err(Error::custom("there is no input"))
    }

    fn deserialize_struct<V: Visitor<'de>>(self, _: &str, keys: Keys, visitor: V) -> serde_json::Result<V::Value> {
        *self.0 = keys;
        self.deserialize_any(visitor)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[derive(serde::Deserialize)]
    struct Login {
        password: String,
        #[serde(default)]
        remember: Flag,
    }

    #[test]
    fn a_refusal_names_the_key_and_not_the_value() {
        let read = |value| Object::of(value)?.read::<Login>().map(|login| (login.password, login.remember.0));
        let refusal = |value| read(value).unwrap_err().0;
        assert_eq!(read(json!({ "password": "a", "remember": "true", "other": 1 })).unwrap(), ("a".into(), true));
        assert_eq!(refusal(json!({ "password": 31337 })), "'password' has to be a string");
        assert_eq!(refusal(json!({ "password": null })), "'password' is missing");
        assert_eq!(refusal(json!({ "remember": "expected secret" })), "'remember' has to be true or false");
        assert_eq!(keys_of::<Login>(), ["password", "remember"]);
    }
}
