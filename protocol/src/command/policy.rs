//! Policies: settings for all the queues or exchanges whose names match a pattern.

use crate::message::Table;
use fancy_regex::{Regex, RegexBuilder};
use rkyv::with::Skip;
use rkyv::{Archive, Deserialize, Serialize};
use std::sync::OnceLock;

const PATTERN_BYTES_MAX: usize = 4096;

/// A pattern that needs more steps than this for a name does not match it, so none can stall the machine.
const BACKTRACKS_MAX: usize = 10_000;

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[rkyv(derive(PartialEq, Eq, PartialOrd, Ord))]
pub enum PolicyKind {
    User,
    /// An operator policy can only lower limits, and applies together with the user's.
    Operator,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub enum AppliesTo {
    All,
    Exchanges,
    Queues,
    ClassicQueues,
    QuorumQueues,
    Streams,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Policy {
    pub pattern: Pattern,
    pub applies_to: AppliesTo,
    /// Of the policies of one kind that match, only the highest applies.
    pub priority: i64,
    /// The keys are the names of arguments, without their `x-`.
    pub definition: Table,
}

/// A regular expression with look-around, as RabbitMQ's users write them. It may match anywhere in a name.
#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub struct Pattern {
    text: String,
    #[rkyv(with = Skip)]
    compiled: OnceLock<Result<Regex, String>>,
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl From<&str> for Pattern {
    fn from(text: &str) -> Self {
        Self { text: text.into(), compiled: OnceLock::new() }
    }
}

impl Pattern {
    /// The template with `{username}` and `{vhost}` replaced by patterns that match just those names.
    pub fn filled(template: &str, user: &str, virtual_host: &str) -> Self {
        let parts =
            template.split("{username}").map(|part| part.replace("{vhost}", &fancy_regex::escape(virtual_host)));
        parts.collect::<Vec<_>>().join(&fancy_regex::escape(user)).as_str().into()
    }

    pub fn names_client(&self) -> bool {
        self.text.contains("{client_id}")
    }

    /// Replaces `{client_id}` by a pattern that matches just this id, or with `None` nothing.
    pub fn fill_client(&mut self, id: Option<&str>) {
        if self.names_client() {
            *self =
                self.text.replace("{client_id}", &id.map_or(r"[^\s\S]".into(), fancy_regex::escape)).as_str().into();
        }
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// The work of matching one name. It depends only on the text, so that it is the same in every release.
    pub fn cost(&self) -> u64 {
        let may_backtrack = self.text.as_bytes().windows(2).any(|pair| match pair {
            [b'(', b'?'] | [b'+' | b'*' | b'?' | b'}', b'+'] => true,
            [b'\\', next] => next.is_ascii_alphanumeric() && !b"dswDSW".contains(next),
            _ => false,
        });
        self.text.len() as u64 / 16 + if may_backtrack { 128 } else { 2 }
    }

    pub fn check(&self) -> Result<(), String> {
        self.compiled().as_ref().map(drop).map_err(Clone::clone)
    }

    pub fn matches(&self, name: &[u8]) -> bool {
        self.compiled().as_ref().is_ok_and(|regex| regex.is_match(&*String::from_utf8_lossy(name)).unwrap_or(false))
    }

    fn compiled(&self) -> &Result<Regex, String> {
        self.compiled.get_or_init(|| match self.text.len() {
            0..=PATTERN_BYTES_MAX => {
                RegexBuilder::new(&self.text).backtrack_limit(BACKTRACKS_MAX).build().map_err(|error| error.to_string())
            }
            _ => Err(format!("it is longer than {PATTERN_BYTES_MAX} bytes")),
        })
    }
}
