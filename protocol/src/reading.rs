//! How a client wants a stream read: where from, which messages, and in what form.

use crate::Name;
use crate::command::StreamState;
use crate::log::Content;
use crate::message::{TableRef, Value, parse_age};
use rkyv::{Archive, Deserialize, Serialize};

/// The limit on a reader's filter values, among which each message's is looked for.
pub const FILTER_VALUES_MAX: usize = 1024;

/// A reader that asks for the last messages wants few, and one append may hold a hundred thousand.
pub const LAST_MAX: u64 = 1000;

#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct Reading {
    pub start: Start,
    pub filter: Option<Filter>,
    /// The name of the reader's stored offset and of its reader group, or nothing.
    pub name: Name,
    pub form: Form,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq)]
pub enum Start {
    First,
    /// At the messages that were appended together last, or at the last [`LAST_MAX`] of them.
    Last,
    #[default]
    Next,
    Offset(u64),
    /// At this many milliseconds since 1970.
    Time(u64),
    /// This many milliseconds ago.
    Age(u64),
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct Filter {
    /// The values in order.
    values: Vec<Name>,
    takes_unfiltered: bool,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub enum Form {
    /// Deliveries with tags. A named reader starts after its stored offset, which its acks move on.
    #[default]
    Messages,
    /// The stream protocol's chunks, which its allowance counts.
    Chunks,
    /// Chunks, for as long as the reader is the active one of its group.
    SingleActive { super_stream: Option<Name> },
    /// Nothing but the news that the stream has been deleted. This is for a producer, and takes its permission.
    Nothing,
}

impl Reading {
    /// Reads a consumer's arguments. Returns `None` if none is a stream's. An error names the argument and the cause.
    pub fn of(arguments: TableRef) -> Result<Option<Self>, (&'static str, String)> {
        fn read<'a, T>(
            arguments: TableRef<'a>,
            name: &'static str,
            expected: &str,
            parse: impl Fn(Value<'a>) -> Option<T>,
        ) -> Result<Option<T>, (&'static str, String)> {
            let read = |value| parse(value).ok_or_else(|| (name, format!("expected {expected}, got {value}")));
            arguments.get(name).map(read).transpose()
        }
        let expected = "first, last, next, an offset, a timestamp or an age such as 1h";
        let start = read(arguments, "x-stream-offset", expected, Start::of)?;
        let takes_unfiltered = read(arguments, "x-stream-match-unfiltered", "a boolean", Value::as_bool)?;
        let filter = read(arguments, "x-stream-filter", &format!("1 to {FILTER_VALUES_MAX} strings"), |value| {
            let values = value.as_array().map_or(vec![value], Vec::from_iter).into_iter().map(Value::as_string);
            Filter::new(values.collect::<Option<Vec<_>>>()?, takes_unfiltered == Some(true))
        })?;
        let name = read(arguments, "x-stream-reader-name", "a string of 1 to 255 bytes", |value| {
            value.as_string().filter(|name| (1..=255).contains(&name.len())).map(Name::from)
        })?;
        let is_given = start.is_some() || filter.is_some() || name.is_some();
        let (start, name) = (start.unwrap_or_default(), name.unwrap_or_default());
        Ok(is_given.then_some(Self { start, filter, name, form: Form::Messages }))
    }
}

impl Start {
    pub fn of(value: Value) -> Option<Self> {
        if value.kind() == b'T' {
            return Some(Self::Time(u64::from_be_bytes(value.as_bytes().try_into().ok()?).saturating_mul(1000)));
        }
        match value.as_string() {
            Some(b"first") => Some(Self::First),
            Some(b"last") => Some(Self::Last),
            Some(b"next") => Some(Self::Next),
            text => {
                text.and_then(parse_age).map(Self::Age).or(value.as_number().map(|it| Self::Offset(it.max(0) as u64)))
            }
        }
    }

    /// Returns the offset and the time before which nothing is read. An offset beyond the end stands for the end.
    pub fn resolve(self, stream: &StreamState, wall_millis: u64) -> (u64, u64) {
        match self {
            Self::First => (stream.first, 0),
            Self::Last => (stream.last_append.max(stream.end.saturating_sub(LAST_MAX)), 0),
            Self::Next => (stream.next, 0),
            Self::Offset(offset) => (offset.min(stream.next), 0),
            Self::Time(time) => (stream.first, time),
            Self::Age(age) => (stream.first, wall_millis.saturating_sub(age)),
        }
    }
}

/// As people type it: `first`, `last`, `next`, an offset, an age, or `@` and the seconds since 1970.
impl std::str::FromStr for Start {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let time =
            || text.strip_prefix('@')?.parse::<u64>().ok().map(|seconds| Self::Time(seconds.saturating_mul(1000)));
        let start =
            text.parse().ok().map(Self::Offset).or_else(time).or_else(|| Self::of(Value::string(text.as_bytes())));
        start.ok_or("expected first, last, next, an offset, an age such as 1h, or @ and the seconds since 1970")
    }
}

impl Filter {
    /// Returns `None` for no values, or too many.
    pub fn new(values: Vec<&[u8]>, takes_unfiltered: bool) -> Option<Self> {
        let mut values = Vec::from_iter(values.into_iter().map(Name::from));
        values.sort();
        (1..=FILTER_VALUES_MAX).contains(&values.len()).then_some(Self { values, takes_unfiltered })
    }

    pub fn takes(&self, content: Content) -> bool {
        let is_wanted = |value| self.values.binary_search_by(|it| (**it).cmp(value)).is_ok();
        content.filter_value().map_or(self.takes_unfiltered, is_wanted)
    }
}
