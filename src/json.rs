//! Between AMQP's tables and JSON.

use base64::prelude::{BASE64_STANDARD, Engine};
use lockstep_actors::handles::{self, Error, fields_of, table_of};
use lockstep_protocol::amqp091::{Table, TableRef};
use serde_json::{Map, Value};

pub(crate) fn of_table(table: TableRef) -> Value {
    of_value(handles::Value::Table(fields_of(table)))
}

pub(crate) fn to_table(object: Map<String, Value>) -> Result<Table, Error> {
    table_of(to_fields(object))
}

/// One object with the fields of both.
pub(crate) fn joined(mut object: Value, more: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut object, more) {
        fields.extend(more);
    }
    object
}

/// RabbitMQ leaves such fields out, and its tools fail on a null.
pub(crate) fn without_nulls(mut object: Value) -> Value {
    object.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    object
}

fn of_value(value: handles::Value) -> Value {
    use handles::Value::*;
    match value {
        Bool(value) => value.into(),
        Integer(value) => value.into(),
        Float(value) => value.into(),
        Decimal { scale, digits } => (f64::from(digits) / 10f64.powi(scale.into())).into(),
        Timestamp(seconds) => seconds.into(),
        Text(text) => text.into(),
        Bytes(bytes) => String::from_utf8(bytes)
            .unwrap_or_else(|error| format!("Not UTF-8, base64 is: {}", BASE64_STANDARD.encode(error.as_bytes())))
            .into(),
        Array(values) => values.into_iter().map(of_value).collect(),
        Table(fields) => fields.into_iter().map(|(name, value)| (name, of_value(value))).collect(),
        _ => Value::Null,
    }
}

fn to_fields(object: Map<String, Value>) -> Vec<(String, handles::Value)> {
    object.into_iter().map(|(name, value)| (name, to_value(value))).collect()
}

fn to_value(value: Value) -> handles::Value {
    match value {
        Value::Null => handles::Value::Null,
        Value::Bool(value) => value.into(),
        Value::Number(number) => number.as_i64().map_or(number.as_f64().unwrap_or_default().into(), Into::into),
        Value::String(text) => text.into(),
        Value::Array(values) => handles::Value::Array(values.into_iter().map(to_value).collect()),
        Value::Object(object) => handles::Value::Table(to_fields(object)),
    }
}
