//! The configuration that an import is putting together.

use toml::{Table, Value};

#[derive(Default)]
pub(super) struct Draft {
    pub table: Table,
    /// The name of each secret's file, and the secret.
    pub secrets: Vec<(String, String)>,
    /// What the user has to add, since `rabbitmq.conf` does not say it.
    pub to_do: Vec<&'static str>,
    /// How the names of the secrets' files begin.
    stem: String,
}

impl Draft {
    pub fn new(stem: &str) -> Self {
        Self { stem: stem.into(), ..Self::default() }
    }

    /// Sets a key, which follows the names of its sections, if there is a value.
    pub fn set(&mut self, path: &[&str], value: Option<impl Into<Value>>) {
        let (Some(value), Some((key, sections))) = (value, path.split_last()) else { return };
        let table = sections.iter().fold(&mut self.table, |table, section| {
            table.entry(*section).or_insert(Table::new().into()).as_table_mut().expect("no key is named like a section")
        });
        table.insert(key.to_string(), value.into());
    }

    pub fn set_list(&mut self, path: &[&str], items: Vec<String>) {
        self.set(path, (!items.is_empty()).then_some(items));
    }

    /// Sets a key to the name of a file that is to hold the secret.
    pub fn set_secret(&mut self, path: &[&str], secret: Option<String>) {
        let Some(secret) = secret else { return };
        let file = format!("{}.{}", self.stem, path.join("_").trim_end_matches("_file"));
        self.set(path, Some(file.as_str()));
        self.secrets.push((file, secret));
    }

    pub fn has(&self, key: &str) -> bool {
        self.table.contains_key(key)
    }
}
