//! Reading `rabbitmq.conf`, and noting what becomes of each key. A value may be a secret, so no error quotes one.

use crate::text;
use std::collections::BTreeMap;

#[derive(Default)]
pub(super) struct Conf {
    entries: Vec<Entry>,
    /// The entry that counts for each key, which is the last.
    current: BTreeMap<String, usize>,
}

struct Entry {
    key: String,
    value: String,
    /// The file and the line.
    place: String,
    fate: Fate,
}

enum Fate {
    Unread,
    Used,
    LeftOut(&'static str),
}

impl Conf {
    /// Adds a file, whose keys override the earlier ones.
    pub fn add(&mut self, file: &str, whole: &str) -> Result<(), String> {
        let whole = &whole.replace("\r\n", "\n").replace('\r', "\n");
        let mut lines = (1..).zip(whole.lines());
        while let Some((number, line)) = lines.next() {
            let (line, place) = (line.trim_matches([' ', '\t']), format!("{file}, line {number}"));
            let refuse = |cause: &str| format!("{place}: {cause}{}", text::hint(whole, number));
            if line.is_empty() || line.starts_with('#') {
                continue;
            } else if line.starts_with(['[', '{', '%']) {
                return Err(refuse(
                    "expected KEY = VALUE; a file of Erlang terms, such as advanced.config, is not read",
                ));
            } else if line.split_whitespace().next() == Some("include") && !line.contains('=') {
                let fate = Fate::LeftOut("includes are not followed; name those files after this one");
                self.entries.push(Entry { key: "include".into(), value: String::new(), place, fate });
                continue;
            }
            let is_word =
                |word: &str| !word.is_empty() && word.chars().all(|it| it.is_ascii_alphanumeric() || "_-".contains(it));
            let setting = line.split_once('=').map(|(key, rest)| (key.trim_end_matches([' ', '\t']), rest));
            let setting = setting.filter(|(key, _)| key.replace("\\.", "_").split('.').all(is_word));
            let (key, rest) = setting.ok_or_else(|| refuse("expected KEY = VALUE"))?;
            let value = value(rest.trim_start(), lines.by_ref().map(|(_, line)| line)).map_err(refuse)?;
            let fate = match &value {
                it if it.contains("$(") => Fate::LeftOut("its value comes from an environment variable"),
                it if it.starts_with("encrypted:") => Fate::LeftOut("its value is encrypted"),
                _ => Fate::Unread,
            };
            if let Some(earlier) = self.current.insert(key.into(), self.entries.len()) {
                self.entries[earlier].fate = Fate::LeftOut("a later line sets it again");
            }
            self.entries.push(Entry { key: key.into(), value, place, fate });
        }
        Ok(())
    }

    fn find(&self, key: &str) -> Option<usize> {
        self.current.get(key).copied().filter(|index| !matches!(self.entries[*index].fate, Fate::LeftOut(_)))
    }

    /// Whether the key is in a file, even with a value that cannot be used.
    pub fn has(&self, key: &str) -> bool {
        self.current.contains_key(key)
    }

    pub fn peek(&self, key: &str) -> Option<&str> {
        self.find(key).map(|index| self.entries[index].value.as_str())
    }

    pub fn take(&mut self, key: &str) -> Option<String> {
        let index = self.find(key)?;
        self.entries[index].fate = Fate::Used;
        Some(self.entries[index].value.clone())
    }

    /// Takes the first of several keys that mean the same.
    pub fn take_first(&mut self, keys: &[&str]) -> Option<String> {
        let first = keys.iter().find_map(|key| self.take(key))?;
        for key in keys {
            match self.peek(key) == Some(&first) {
                true => drop(self.take(key)),
                false => self.leave(key, "Lockstep has one setting for this and another key, whose value was taken"),
            }
        }
        Some(first)
    }

    pub fn take_as<T>(
        &mut self,
        key: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let Some(value) = self.take(key) else { return Ok(None) };
        let refusal = || format!("{}: {key} has to be {expected}", self.entries[self.current[key]].place);
        parse(&value).map(Some).ok_or_else(refusal)
    }

    pub fn take_flag(&mut self, key: &str) -> Result<Option<bool>, String> {
        self.take_as(key, "true or false", |value| value.parse().ok())
    }

    pub fn take_port(&mut self, key: &str) -> Result<Option<u16>, String> {
        self.take_as(key, "a port", |value| value.parse().ok())
    }

    /// Takes the values of `prefix.1`, `prefix.2` and so on.
    pub fn take_list(&mut self, prefix: &str) -> Vec<String> {
        self.under(prefix).iter().filter_map(|name| self.take(&format!("{prefix}.{name}"))).collect()
    }

    /// Returns the rest of each key that continues `prefix`, with numbers in their order.
    pub fn under(&self, prefix: &str) -> Vec<String> {
        let names = self.current.keys().filter_map(|key| key.strip_prefix(prefix)?.strip_prefix('.'));
        let mut names = Vec::from_iter(names.map(String::from));
        names.sort_by_key(|name| name.split('.').next().and_then(|first| first.parse::<u64>().ok()));
        names
    }

    pub fn leave(&mut self, key: &str, reason: &'static str) {
        if let Some(index) = self.find(key) {
            self.entries[index].fate = Fate::LeftOut(reason);
        }
    }

    pub fn leave_under(&mut self, prefix: &str, reason: &'static str) {
        self.under(prefix).iter().for_each(|name| self.leave(&format!("{prefix}.{name}"), reason));
    }

    pub fn used(&self) -> usize {
        self.entries.iter().filter(|entry| matches!(entry.fate, Fate::Used)).count()
    }

    /// Returns a line for each key that was not used. `reason` explains those that nothing has asked for.
    pub fn left_out(&self, reason: fn(&str) -> &'static str) -> Vec<String> {
        let line = |Entry { key, place, fate, .. }: &Entry| match fate {
            Fate::Used => None,
            Fate::Unread => Some(format!("{key} ({place}): {}", reason(key))),
            Fate::LeftOut(reason) => Some(format!("{key} ({place}): {reason}")),
        };
        self.entries.iter().filter_map(line).collect()
    }
}

/// Reads a value, which ends at a `#` unless it is in single quotes. A quoted one may go on over further lines.
fn value<'a>(start: &str, mut further: impl Iterator<Item = &'a str>) -> Result<String, &'static str> {
    let Some(quote) = ["'''", "'"].into_iter().find(|quote| start.starts_with(quote)) else {
        let value = start.split('#').next().unwrap_or_default().trim_end();
        return if value.is_empty() { Err("the value is missing") } else { Ok(value.into()) };
    };
    let (mut value, mut line) = (String::new(), &start[quote.len()..]);
    loop {
        match line.split_once(quote) {
            Some((end, rest)) if rest.trim().is_empty() || rest.trim().starts_with('#') => return Ok(value + end),
            Some(_) => return Err("there is text after the closing quote"),
            None => value.extend([line, "\n"]),
        }
        line = further.next().ok_or("the quote is not closed")?;
    }
}
