//! Whether a message is one that an operator is looking for.

use lockstep_protocol::Fault;
use lockstep_protocol::log::Serial;
use lockstep_protocol::machine::Browsed;
use lockstep_protocol::message::{Message, Property, Value};
use lockstep_protocol::peer::Criteria;
use lockstep_protocol::selector::{Condition, Fields};

pub(super) struct Matcher {
    criteria: Criteria,
    condition: Option<Condition>,
    /// The wanted id, if it has the form of the broker's own.
    serial: Option<Serial>,
    wall_millis: u64,
}

impl Matcher {
    pub fn new(mut criteria: Criteria, wall_millis: u64) -> Result<Self, Fault> {
        let condition = criteria.selector.as_ref().map(Condition::parse).transpose()?;
        criteria.text = criteria.text.map(|text| text.to_lowercase());
        Ok(Self { serial: criteria.id.as_ref().and_then(|id| id.parse().ok()), criteria, condition, wall_millis })
    }

    /// Judges by what is known without reading the message.
    pub fn may_match(&self, facts: &Browsed) -> bool {
        facts.returns >= self.criteria.returns_min
            && self.criteria.index_max.is_none_or(|index| facts.message.index <= index)
            && self.criteria.serial.is_none_or(|it| it == facts.message.into())
    }

    /// `death` is the queue in which the message last died, and the reason.
    pub fn matches(&self, facts: &Browsed, message: &Message, death: Option<(&[u8], &[u8])>) -> bool {
        let Criteria { id, headers, text, died_in, reason, .. } = &self.criteria;
        let properties = message.parsed_properties();
        let has_id = |id: &String| {
            [Property::MessageId, Property::CorrelationId].iter().any(|it| properties.get(*it) == Some(id.as_bytes()))
                || self.serial == Some(facts.message.into())
        };
        let has_header = |(name, wanted): &(lockstep_protocol::Name, Option<String>)| {
            let value = properties.headers().get(&**name);
            value.is_some_and(|value| wanted.as_ref().is_none_or(|text| is_written(value, text)))
        };
        died_in.as_deref().is_none_or(|wanted| death.is_some_and(|(queue, _)| queue == wanted))
            && reason.as_deref().is_none_or(|wanted| death.is_some_and(|(_, reason)| reason == wanted))
            && id.as_ref().is_none_or(has_id)
            && headers.iter().all(has_header)
            && self.condition.as_ref().is_none_or(|it| it.matches(&Fields::of(message, self.wall_millis), &mut 0))
            && text.as_ref().is_none_or(|text| String::from_utf8_lossy(message.body).to_lowercase().contains(text))
    }
}

fn is_written(value: Value, text: &str) -> bool {
    match (value.as_integer(), value.as_float(), value.as_bool()) {
        (Some(number), ..) => text.parse() == Ok(number),
        (_, Some(number), _) => text.parse() == Ok(number),
        (.., Some(flag)) => text.parse() == Ok(flag),
        _ => value.as_bytes() == text.as_bytes(),
    }
}
