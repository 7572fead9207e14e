//! Selectors: conditions on a message's properties, in JMS's subset of SQL-92 or in AMQP's SQL filter expressions.
//!
//! Selectors run in the machine, so what a released one means never changes.

mod evaluate;
mod fields;
mod filters;
mod lexer;
mod like;
mod parser;
#[cfg(test)]
mod tests;

pub use fields::{Field, Fields, Operand, PROPERTY_NAMES};
pub use filters::{Filters, SELECTOR_FILTER};

use crate::command::{Dialect, Selector};
use crate::limits::SELECTOR_BYTES_MAX;
use crate::message::TableRef;
use crate::{Cause, Fault, Name};

/// The argument of a binding or a consumer that holds its selector.
pub const SELECTOR_ARGUMENT: &str = "x-selector";

/// A selector that has been parsed.
#[derive(Debug)]
pub struct Condition {
    pub source: Selector,
    root: Expression,
}

#[derive(Debug)]
enum Expression {
    Literal(Literal),
    Field(Field),
    /// The time, in milliseconds since 1970.
    Now,
    Not(Box<Self>),
    All(Vec<Self>),
    Any(Vec<Self>),
    Compare(Comparison, Box<[Self; 2]>),
    Calculate(Arithmetic, Box<[Self; 2]>),
    /// The subject, and its lower and upper bounds.
    Between(Box<[Self; 3]>),
    In(Box<Self>, Vec<Self>),
    Like(Box<Self>, like::Pattern),
    IsNull(Box<Self>),
}

#[derive(Clone, Debug, PartialEq)]
enum Literal {
    Null,
    Bool(bool),
    Integer(i64),
    Float(f64),
    Text(Vec<u8>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Comparison {
    Equal,
    Unequal,
    Less,
    AtMost,
    Greater,
    AtLeast,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

/// What is wrong with a selector, and at which byte.
struct SyntaxError(usize, String);

impl Condition {
    pub fn parse(source: &Selector) -> Result<Self, Fault> {
        let Selector { dialect, text } = source;
        if text.len() > SELECTOR_BYTES_MAX {
            let cause = format!("the selector is longer than the limit of {SELECTOR_BYTES_MAX} bytes");
            return Err(Cause::PreconditionFailed.because(cause));
        }
        let root = parser::parse(text, *dialect).map_err(|SyntaxError(at, cause)| {
            let position = text[..at].chars().count() + 1;
            Cause::PreconditionFailed.because(format!("invalid selector at position {position}: {}", Name::from(cause)))
        })?;
        Ok(Self { source: source.clone(), root })
    }

    /// A field, and the [keys](Operand::key) of which its value has to have one if the message is to match.
    pub fn requirement(&self) -> Option<(&Field, Vec<u64>)> {
        self.root.requirement()
    }
}

impl Expression {
    fn requirement(&self) -> Option<(&Field, Vec<u64>)> {
        let key = |it: &Self| if let Self::Literal(literal) = it { literal.operand().key() } else { None };
        match self {
            Self::All(parts) => parts.iter().find_map(Self::requirement),
            Self::Any(parts) => {
                let all = parts.iter().map(Self::requirement).collect::<Option<Vec<_>>>()?;
                let field = all.first().map(|(field, _)| *field).filter(|first| all.iter().all(|it| it.0 == *first))?;
                Some((field, all.into_iter().flat_map(|(_, keys)| keys).collect()))
            }
            Self::Compare(Comparison::Equal, sides) => match &**sides {
                [Self::Field(field), other] | [other, Self::Field(field)] => Some((field, vec![key(other)?])),
                _ => None,
            },
            Self::In(subject, list) if let Self::Field(field) = &**subject => {
                Some((field, list.iter().map(key).collect::<Option<_>>()?))
            }
            _ => None,
        }
    }
}

impl Literal {
    fn operand(&self) -> Operand<'_> {
        match self {
            Self::Null => Operand::Null,
            Self::Bool(value) => Operand::Bool(*value),
            Self::Integer(value) => Operand::Integer(*value),
            Self::Float(value) => Operand::Float(*value),
            Self::Text(bytes) => Operand::Text(bytes),
        }
    }
}

impl Selector {
    /// A JMS selector. As in JMS, a blank one is none.
    pub fn jms(text: &[u8]) -> Result<Option<Self>, Fault> {
        let text = std::str::from_utf8(text).map_err(|_| Cause::PreconditionFailed.because("a selector is UTF-8"))?;
        Ok((!text.trim().is_empty()).then(|| Self { dialect: Dialect::Jms, text: text.into() }))
    }

    /// The selector in the argument of this name.
    pub fn in_argument(arguments: TableRef, name: &str) -> Result<Option<Self>, Fault> {
        let Some(value) = arguments.get(name).filter(|value| !value.is_void()) else { return Ok(None) };
        let wrong = || Cause::PreconditionFailed.because(format!("invalid arg '{name}': expected text, got {value}"));
        Self::jms(value.as_string().ok_or_else(wrong)?)
    }

    /// The selector among a consumer's arguments, which is known to parse.
    pub fn of_consumer(arguments: TableRef) -> Result<Option<Box<Self>>, Fault> {
        let selector = Self::in_argument(arguments, SELECTOR_ARGUMENT)?.or(Self::in_argument(arguments, "selector")?);
        selector.map(|selector| Condition::parse(&selector).map(|_| selector.into())).transpose()
    }
}
