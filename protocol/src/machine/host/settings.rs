//! What a queue's arguments mean.

use crate::amqp091::Value;
use crate::{Code, Fault, Name, log::QueueDefinition};
use rkyv::{Archive, Deserialize, Serialize};

/// As in RabbitMQ 4, for a queue of type `quorum`.
const DELIVERY_LIMIT_DEFAULT: u64 = 20;

#[derive(Clone, Copy)]
enum Shape {
    Integer { min: i64, max: i64 },
    Name,
    OneOf(&'static [&'static str]),
}

/// The arguments that are checked, and that a redeclaration has to repeat. Any others are only remembered.
const ARGUMENTS: [(&str, Shape); 4] = [
    ("x-queue-type", Shape::OneOf(&["classic", "quorum"])),
    ("x-dead-letter-exchange", Shape::Name),
    ("x-dead-letter-routing-key", Shape::Name),
    ("x-delivery-limit", Shape::Integer { min: i64::MIN, max: i64::MAX }),
];

#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default)]
pub(super) struct Settings {
    pub dead_letter_exchange: Option<Name>,
    pub dead_letter_routing_key: Option<Name>,
    /// How often a message may come back.
    pub delivery_limit: Option<u64>,
    pub shows_delivery_count: bool,
}

impl Shape {
    fn check(self, value: Value) -> Result<(), String> {
        let (fits, expected) = match self {
            Self::Integer { min: i64::MIN, .. } => (value.as_integer().is_some(), "an integer".into()),
            Self::Integer { min, max } => (
                value.as_integer().is_some_and(|it| (min..=max).contains(&it)),
                format!("an integer from {min} to {max}"),
            ),
            Self::Name => (value.as_string().is_some_and(|it| it.len() <= 255), "a string of up to 255 bytes".into()),
            Self::OneOf(words) => (
                words.iter().any(|word| value.as_string() == Some(word.as_bytes())),
                format!("one of {}", words.join(", ")),
            ),
        };
        if fits { Ok(()) } else { Err(format!("expected {expected}, got {value}")) }
    }
}

impl QueueDefinition {
    /// The `x-queue-type`, which sets only defaults: there is one kind of queue.
    pub fn kind(&self) -> &[u8] {
        self.arguments.get("x-queue-type").and_then(|value| value.as_string()).unwrap_or(b"classic")
    }

    pub(super) fn check_arguments(&self, queue: &Name) -> Result<(), Fault> {
        let invalid = |name, cause| {
            Code::PreconditionFailed.because(format!("invalid arg '{name}' for queue '{queue}': {cause}"))
        };
        for (name, shape) in ARGUMENTS {
            self.arguments
                .get(name)
                .map_or(Ok(()), |value| shape.check(value))
                .map_err(|cause| invalid(name, cause))?;
        }
        match (self.arguments.get("x-dead-letter-routing-key"), self.arguments.get("x-dead-letter-exchange")) {
            (Some(_), None) => Err(invalid("x-dead-letter-routing-key", "it needs x-dead-letter-exchange".into())),
            _ => Ok(()),
        }
    }

    /// The names of the arguments that have to be the same, beside the type.
    pub(super) fn compared_arguments() -> impl Iterator<Item = &'static str> {
        ARGUMENTS.into_iter().map(|(name, _)| name).skip(1)
    }
}

impl Settings {
    pub fn of(definition: &QueueDefinition) -> Self {
        let name = |key| definition.arguments.get(key).and_then(Value::as_string).map(Name::from);
        let is_quorum = definition.kind() == b"quorum";
        let limit = definition.arguments.get("x-delivery-limit").and_then(Value::as_integer);
        Self {
            dead_letter_exchange: name("x-dead-letter-exchange"),
            dead_letter_routing_key: name("x-dead-letter-routing-key"),
            delivery_limit: limit.map_or(is_quorum.then_some(DELIVERY_LIMIT_DEFAULT), |limit| limit.try_into().ok()),
            shows_delivery_count: is_quorum || limit.is_some(),
        }
    }
}
