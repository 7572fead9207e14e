//! An AMQP 1.0 source's filters: JMS's, those of AMQP's filter expressions, and RabbitMQ's for streams.

use super::{Operand, PROPERTY_NAMES};
use crate::log::{Dialect, Selector};
use crate::message::Table;
use crate::reading::{Reading, Start};
use crate::wire::amqp10::{CONTAINER_HEADER, Condition, Failure, Value, put_field};
use crate::{Fault, Name};

pub const SELECTOR_FILTER: &str = "apache.org:selector-filter:string";
const NO_LOCAL_FILTER: &str = "apache.org:no-local-filter:list";
const SQL_FILTER: &str = "amqp:sql-filter";
const PROPERTIES_FILTER: &str = "amqp:properties-filter";
const APPLICATION_PROPERTIES_FILTER: &str = "amqp:application-properties-filter";

const CODES: [(u64, &str); 5] = [
    (0x468c_0000_0003, NO_LOCAL_FILTER),
    (0x468c_0000_0004, SELECTOR_FILTER),
    (0x120, SQL_FILTER),
    (0x173, PROPERTIES_FILTER),
    (0x174, APPLICATION_PROPERTIES_FILTER),
];

/// Each means what its 0-9-1 argument does.
const STREAM_FILTERS: [(&str, &str); 4] = [
    ("rabbitmq:stream-offset-spec", "x-stream-offset"),
    ("rabbitmq:stream-filter", "x-stream-filter"),
    ("rabbitmq:stream-match-unfiltered", "x-stream-match-unfiltered"),
    ("lockstep:stream-reader-name", "x-stream-reader-name"),
];

#[derive(Debug, Default)]
pub struct Filters {
    pub reading: Option<Box<Reading>>,
    /// All the conditions as one selector, which is known to parse.
    pub selector: Option<Box<Selector>>,
    pub is_no_local: bool,
}

impl Filters {
    /// `container_id` is the client's, whose own messages a `no-local` filter leaves out.
    pub fn parse(filters: Value, container_id: &[u8]) -> Result<Self, Failure> {
        let (mut arguments, mut time, mut conditions, mut is_no_local) = (Table::default(), None, Vec::new(), false);
        for (key, filter) in
            filters.pairs().filter(|(_, filter)| !filter.is_null() || filter.descriptor_code().is_some())
        {
            let coded = CODES.iter().find(|(code, _)| filter.descriptor_code() == Some(*code));
            let name = coded.map(|(_, name)| name.as_bytes()).or(filter.descriptor_name()).or(key.as_text());
            let (name, value) =
                (name.and_then(|name| std::str::from_utf8(name).ok()).unwrap_or_default(), filter.described());
            let invalid = |cause: &str| Condition::INVALID_FIELD.because(format!("the filter '{name}': {cause}"));
            match name {
                SELECTOR_FILTER | SQL_FILTER => {
                    let text = value.as_text().ok_or_else(|| invalid("expected a string"))?;
                    let dialect = if name == SQL_FILTER { Dialect::Sql } else { Dialect::Jms };
                    let selector = Selector::jms(text).map_err(refusal)?.map(|it| Selector { dialect, ..it });
                    conditions.extend(selector.map(checked).transpose()?);
                }
                NO_LOCAL_FILTER => is_no_local = true,
                PROPERTIES_FILTER | APPLICATION_PROPERTIES_FILTER if value.is_map() => {
                    for (field, wanted) in value.pairs().filter(|(_, wanted)| !wanted.is_null()) {
                        let text = comparison(field, name == PROPERTIES_FILTER, wanted).map_err(|it| invalid(&it))?;
                        conditions.push(Selector { dialect: Dialect::Sql, text });
                    }
                }
                PROPERTIES_FILTER | APPLICATION_PROPERTIES_FILTER => return Err(invalid("expected a map")),
                _ if let Some((_, argument)) = STREAM_FILTERS.iter().find(|(known, _)| *known == name) => {
                    put_field(&mut arguments, argument.as_bytes(), value);
                    time = time.or(value.as_timestamp());
                }
                _ => {
                    return Err(
                        Condition::NOT_IMPLEMENTED.because(format!("the filter '{}' is unknown", Name::from(name)))
                    );
                }
            }
        }
        conditions.extend(is_no_local.then(|| {
            let id = quoted(&String::from_utf8_lossy(container_id));
            Selector {
                dialect: Dialect::Jms,
                text: format!(r#""{CONTAINER_HEADER}" IS NULL OR "{CONTAINER_HEADER}" <> {id}"#),
            }
        }));
        Ok(Self {
            reading: reading_of(&arguments, time)?,
            selector: conjunction(conditions)?.map(Box::new),
            is_no_local,
        })
    }
}

fn refusal(fault: Fault) -> Failure {
    Condition::INVALID_FIELD.because(fault.text)
}

fn checked(selector: Selector) -> Result<Selector, Failure> {
    super::Condition::parse(&selector).map(|_| selector).map_err(refusal)
}

fn conjunction(mut conditions: Vec<Selector>) -> Result<Option<Selector>, Failure> {
    let [Selector { dialect, .. }, _, ..] = conditions[..] else { return conditions.pop().map(checked).transpose() };
    if conditions.iter().any(|it| it.dialect != dialect) {
        return Err(Condition::INVALID_FIELD.because("a source has JMS's filters or filter expressions, and not both"));
    }
    let text = Vec::from_iter(conditions.iter().map(|it| format!("({})", it.text))).join(" AND ");
    checked(Selector { dialect, text }).map(Some)
}

fn reading_of(arguments: &Table, time: Option<i64>) -> Result<Option<Box<Reading>>, Failure> {
    let invalid = |(argument, cause): (&str, String)| {
        let name = STREAM_FILTERS.iter().find(|(_, own)| *own == argument).map_or(argument, |(name, _)| name);
        Condition::INVALID_FIELD.because(format!("the filter '{name}': {cause}"))
    };
    // A table's timestamp has lost its milliseconds.
    let exact =
        |it: Reading| Reading { start: time.map_or(it.start, |time| Start::Time(time.max(0) as u64)), ..it }.into();
    Ok(Reading::of(arguments.view()).map_err(invalid)?.map(exact))
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// Spells one entry of a property filter as SQL.
fn comparison(field: Value, is_property: bool, wanted: Value) -> Result<String, String> {
    let name = field.as_text().and_then(|name| std::str::from_utf8(name).ok()).ok_or("a field's name is not text")?;
    let field = match name.replace('-', "_") {
        name if is_property && PROPERTY_NAMES.contains(&&*name) => format!("properties.{name}"),
        _ if is_property => return Err(format!("there is no property '{}'", Name::from(name))),
        _ => format!("[{}]", name.replace('[', "[[").replace(']', "]]")),
    };
    let like = |before, text: &str, after| {
        let text = text.replace('!', "!!").replace('%', "!%").replace('_', "!_");
        format!("{field} LIKE {} ESCAPE '!'", quoted(&format!("{before}{text}{after}")))
    };
    let literal = match (wanted.as_text().and_then(|text| std::str::from_utf8(text).ok()), Operand::of(wanted)) {
        (Some(text), _) if let Some(prefix) = text.strip_prefix("&p:") => return Ok(like("", prefix, "%")),
        (Some(text), _) if let Some(suffix) = text.strip_prefix("&s:") => return Ok(like("%", suffix, "")),
        (Some(text), _) => quoted(if text.starts_with("&&") { &text[1..] } else { text }),
        (_, Operand::Text(bytes)) => {
            bytes.iter().fold("0x".into(), |digits: String, byte| digits + &format!("{byte:02x}"))
        }
        (_, Operand::Bool(value)) => value.to_string(),
        (_, Operand::Integer(number)) => number.to_string(),
        (_, Operand::Float(number)) if number.is_finite() => format!("{number:e}"),
        _ => return Err(format!("the value of '{}' is not of a simple type", Name::from(name))),
    };
    Ok(format!("{field} = {literal}"))
}
