//! Between AMQP's tables and JSON.

use base64::prelude::{BASE64_STANDARD, Engine};
use lockstep_actors::handles;
use lockstep_actors::handles::{Error, fields_of, table_of};
use lockstep_protocol::message::{Table, TableRef};
use lockstep_protocol::{Name, message as stored};
use serde_json::{Map, Value};

pub(crate) fn of_table(table: TableRef) -> Value {
    of_value(handles::Value::Table(fields_of(table)))
}

pub(crate) fn to_table(object: Map<String, Value>) -> Result<Table, Error> {
    table_of(to_fields(object)?)
}

/// Converts arguments or a policy. Their strings are names, written so that [`as_arguments`] restores the bytes.
pub(crate) fn of_arguments(table: TableRef) -> Value {
    let fields = table.iter().zip(fields_of(table)).map(|((name, stored), (_, value))| {
        let text = (stored.kind() == b'S').then(|| Name::from(stored.as_bytes()).to_text().into());
        (Name::from(name).to_text(), text.unwrap_or_else(|| of_value(value)))
    });
    fields.collect()
}

/// Turns the strings of a table that was made from JSON back into the bytes of names.
pub(crate) fn as_arguments(table: TableRef) -> Table {
    let bytes = |text| Name::from_text(&String::from_utf8_lossy(text));
    let fields: Vec<_> =
        table.iter().map(|(name, it)| (bytes(name), it, (it.kind() == b'S').then(|| bytes(it.as_bytes())))).collect();
    fields
        .iter()
        .map(|(name, value, text)| (&**name, text.as_ref().map_or(*value, |it| stored::Value::of(b'S', it))))
        .collect()
}

/// Reads an integer, also one with a zero fraction such as 1.0, which is how some tools write every number.
pub(crate) fn whole_number(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| value.as_f64().filter(|it| it.fract() == 0.0 && it.abs() < 9e15).map(|it| it as i64))
}

/// Returns one object with the fields of both.
pub(crate) fn joined(mut object: Value, more: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut object, more) {
        fields.extend(more);
    }
    object
}

/// Drops the null fields, since RabbitMQ leaves them out and its tools fail on a null.
pub(crate) fn without_nulls(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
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

fn to_fields(object: Map<String, Value>) -> Result<Vec<(String, handles::Value)>, Error> {
    object.into_iter().map(|(name, value)| Ok((name, to_value(value)?))).collect()
}

fn to_value(value: Value) -> Result<handles::Value, Error> {
    Ok(match value {
        Value::Null => handles::Value::Null,
        Value::Bool(value) => value.into(),
        Value::Number(number) => match number.as_i64() {
            Some(integer) => integer.into(),
            None if number.is_u64() => return Err(Error::Invalid(format!("a whole number is at most {}", i64::MAX))),
            None => number.as_f64().unwrap_or_default().into(),
        },
        Value::String(text) => text.into(),
        Value::Array(values) => handles::Value::Array(values.into_iter().map(to_value).collect::<Result<_, _>>()?),
        Value::Object(object) => handles::Value::Table(to_fields(object)?),
    })
}
