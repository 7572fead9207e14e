//! What a migration tells its user: a line for each thing as it happens, and a summary at the end.

use super::{Done, Key};
use crate::client::api::rows;
use crate::progress::{Listener, Update};
use crate::text::messages;
use lockstep_protocol::Name;
use serde_json::{Value, json};

/// The error of a migration that ran to its end, and did not bring every message over.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Incomplete(String);

pub(super) struct Report<'a> {
    listener: Listener<'a>,
    is_dry_run: bool,
    is_blocked: bool,
    differences: Vec<String>,
    warnings: Vec<String>,
    moved: Vec<Value>,
    left: Vec<Value>,
    overflowed: u64,
    uncounted: u64,
}

impl<'a> Report<'a> {
    pub fn new(listener: Listener<'a>, is_dry_run: bool) -> Self {
        let (is_blocked, differences, warnings, moved, left, overflowed, uncounted) = Default::default();
        Self { listener, is_dry_run, is_blocked, differences, warnings, moved, left, overflowed, uncounted }
    }

    /// Fails if the listener has gone. Call it before a change, which nobody would hear of.
    pub fn check_listener(&mut self) -> Done {
        self.advance(0, false)
    }

    fn say(&mut self, line: String) {
        let _ = (self.listener)(Update::Line(Name::from(line).to_string()));
    }

    fn verb(&self, done: &'static str, foreseen: &'static str) -> &'static str {
        if self.is_dry_run { foreseen } else { done }
    }

    pub fn difference(&mut self, line: String) {
        self.say(format!("Differs: {line}"));
        self.differences.push(line);
    }

    pub fn differs(&mut self, kind: &str, key: &Key, how: &str) {
        self.difference(format!("{}: {how}", named(kind, key)));
    }

    pub fn warn(&mut self, key: &Key, what: &str) {
        let line = format!("{}: {what}", named("queue", key));
        self.say(format!("Warning: {line}"));
        self.warnings.push(line);
    }

    pub fn copied(&mut self, file: &Value) {
        let sections = ["vhosts", "users", "exchanges", "queues", "bindings", "policies", "parameters"];
        let counts = sections.map(|section| format!("{section} {}", rows(&file[section]).count())).join(", ");
        self.say(format!("{} the definitions: {counts}.", self.verb("Imported", "Would import")));
    }

    pub fn begin(&mut self, count: u64) -> Done {
        self.say(format!("Moving {}. If you interrupt this command, run it again.", messages(count)));
        Ok((self.listener)(Update::Total(count))?)
    }

    pub fn advance(&mut self, count: u64, is_blocked: bool) -> Done {
        if is_blocked && !std::mem::replace(&mut self.is_blocked, true) {
            self.say("Waiting, since Lockstep has a disk or memory alarm.".into());
        }
        Ok((self.listener)(Update::Advance(count))?)
    }

    pub fn moved(&mut self, key: &Key, count: u64) {
        if count > 0 {
            self.say(format!("{} {} of {}.", self.verb("Moved", "Would move"), messages(count), named("queue", key)));
            self.moved.push(json!({ "vhost": key.0, "queue": key.1, "messages": count }));
        }
    }

    pub fn left(&mut self, kind: &str, key: &Key, count: u64, reason: &str) {
        if count > 0 {
            self.say(format!(
                "{} {} in {}: {reason}",
                self.verb("Left", "Would leave"),
                messages(count),
                named(kind, key)
            ));
            self.left.push(json!({ "vhost": key.0, kind: key.1, "messages": count, "reason": reason }));
        }
    }

    pub fn overflowed(&mut self, key: &Key, count: u64) {
        if count > 0 {
            self.warn(key, &format!("its length limit pushed out {} in Lockstep during the move", messages(count)));
            self.overflowed += count;
        }
    }

    pub fn uncounted(&mut self, key: &Key, cause: &str) {
        self.warn(key, &format!("it may hold messages, and cannot be counted: {cause}"));
        self.uncounted += 1;
    }

    pub fn conclude(mut self) -> Done {
        let total = |lines: &[Value]| lines.iter().filter_map(|line| line["messages"].as_u64()).sum::<u64>();
        let (moved, left) = (total(&self.moved), total(&self.left));
        let ending = self.verb("", " Nothing was changed.");
        self.say(format!("{} {} in all.{ending}", self.verb("Moved", "Would move"), messages(moved)));
        let summary = json!({ "differences": self.differences, "warnings": self.warnings, "moved": self.moved, "left": self.left });
        (self.listener)(Update::Summary(summary))?;
        let cause = match (left, self.overflowed) {
            (0, 0) if self.uncounted > 0 => format!("{} of the source's queues cannot be counted", self.uncounted),
            (0, 0) => return Ok(()),
            (0, count) => format!("length limits pushed out {}", messages(count)),
            _ if self.is_dry_run => format!("{} would stay at the source", messages(left)),
            _ => format!("the source still has {}; deal with the causes, and run this again", messages(left)),
        };
        Err(Incomplete(cause).into())
    }
}

fn named(kind: &str, (host, name): &Key) -> String {
    format!("{kind} '{name}' in vhost '{host}'")
}
