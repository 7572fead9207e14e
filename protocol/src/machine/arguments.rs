//! Checking the arguments of a declaration, and comparing them with an earlier one's.

use crate::message::{Table, Value, parse_age};
use crate::{Cause, Fault};
use std::fmt::Display;

#[derive(Clone, Copy)]
pub enum Shape {
    AnyInteger,
    Integer(i64, i64),
    /// An integer that may also come as text. RabbitMQ refuses that for its older arguments.
    Number(u64, u64),
    Boolean,
    Name,
    OneOf(&'static [&'static str]),
    Age,
    OfStreams,
}

impl Shape {
    /// Fails with a description of the expected shape if the value does not have it.
    pub fn check(self, value: Value) -> Result<(), String> {
        let expected = match self {
            Self::AnyInteger if value.as_integer().is_none() => "an integer".into(),
            Self::Integer(min, max) if !value.as_integer().is_some_and(|it| (min..=max).contains(&it)) => match max {
                i64::MAX => format!("an integer of at least {min}"),
                _ => format!("an integer from {min} to {max}"),
            },
            Self::Number(min, max) if !value.as_number().is_some_and(|it| (min as i64..=max as i64).contains(&it)) => {
                format!("a whole number from {min} to {max}")
            }
            Self::Boolean if value.as_bool().is_none() => "a boolean".into(),
            Self::Name if value.as_string().is_none_or(|it| it.len() > 255) => "a string of up to 255 bytes".into(),
            Self::OneOf(words) if !words.iter().any(|word| value.as_string() == Some(word.as_bytes())) => {
                format!("one of {}", words.join(", "))
            }
            Self::Age if value.as_string().and_then(parse_age).is_none() => {
                "a number and one of the units Y, M, D, h, m and s, such as 7D".into()
            }
            Self::OfStreams => return Err("only a stream has it".into()),
            _ => return Ok(()),
        };
        Err(format!("expected {expected}, got {value}"))
    }
}

/// `what` names the queue or exchange in the error text.
pub fn invalid(what: &str, name: &str, cause: impl Display) -> Fault {
    Cause::PreconditionFailed.because(format!("invalid arg '{name}' for {what}: {cause}"))
}

pub fn check(what: &str, arguments: &Table, shapes: &[(&str, Shape)]) -> Result<(), Fault> {
    shapes.iter().try_for_each(|(name, shape)| {
        arguments.get(name).map_or(Ok(()), |value| shape.check(value)).map_err(|cause| invalid(what, name, cause))
    })
}

pub fn check_same<T: PartialEq + Display>(what: &str, field: &str, new: T, old: T) -> Result<(), Fault> {
    let differs = || inequivalent(what, field, format_args!("'{new}'"), format_args!("'{old}'"));
    if new == old { Ok(()) } else { Err(differs()) }
}

pub fn check_same_arguments(what: &str, new: &Table, old: &Table, shapes: &[(&str, Shape)]) -> Result<(), Fault> {
    shapes.iter().try_for_each(|(name, shape)| match (new.get(name), old.get(name)) {
        (None, None) => Ok(()),
        (Some(new), Some(old)) if new.equivalent(old) => Ok(()),
        (Some(new), Some(old)) if matches!(shape, Shape::Number(..)) && new.as_number() == old.as_number() => Ok(()),
        (new, old) => {
            let [new, old] = [new, old].map(|value| value.as_ref().map_or("none".into(), Value::to_string));
            Err(inequivalent(what, name, new, old))
        }
    })
}

fn inequivalent(what: &str, field: &str, new: impl Display, old: impl Display) -> Fault {
    Cause::PreconditionFailed
        .because(format!("inequivalent arg '{field}' for {what}: received {new} but current is {old}"))
}

pub fn refuse_reserved(kind: &str, name: &crate::Name) -> Result<(), Fault> {
    if name.starts_with(b"amq.") {
        return Err(Cause::AccessRefused.because(format!("{kind} name '{name}' contains reserved prefix 'amq.*'")));
    }
    Ok(())
}
