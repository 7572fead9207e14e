//! The configuration file. Its values may be secrets, so no complaint quotes one.

use super::{Complaint, text_file};
use crate::plugin::Plugin;
use lockstep_actors::plugins::Registered;
use serde::de::{DeserializeOwned, value::UnitDeserializer};
use std::path::Path;
use toml::{Table, Value};

const FILE_BYTES_MAX: u64 = 16 << 20;

#[derive(Default)]
pub(super) struct Config {
    /// The file's name and a colon, if there is a file.
    origin: String,
    plugins: Table,
}

/// A plugin that has yet to be given its section.
#[derive(Debug)]
pub(super) struct Configurable {
    name: &'static str,
    configure: fn(Table) -> Result<Registered, String>,
}

impl Configurable {
    pub fn of<P: Plugin<Config: DeserializeOwned>>() -> Self {
        Self { name: P::NAME, configure: |section| parse(section).map(Registered::new::<P>) }
    }
}

impl Config {
    pub fn read(path: Option<&Path>) -> Result<Self, Complaint> {
        let Some(path) = path else { return Ok(Self::default()) };
        let (text, origin) = (text_file::read(path, FILE_BYTES_MAX)?, format!("{}: ", path.display()));
        let mut file: Table = text.parse().map_err(|error: toml::de::Error| {
            let line = text.bytes().take(error.span().map_or(0, |span| span.start)).filter(|it| *it == b'\n').count();
            format!("{origin}line {} is not valid TOML: {}", line + 1, error.message())
        })?;
        match (file.remove("plugins").unwrap_or(Table::new().into()), file.keys().next()) {
            (Value::Table(plugins), None) => Ok(Self { origin, plugins }),
            (_, key) => {
                let key = key.map_or("plugins", String::as_str);
                Err(format!("{origin}{key:?} is not a setting; the file holds only sections [plugins.NAME]").into())
            }
        }
    }

    pub fn plugins(self, known: &[Configurable]) -> Result<Vec<Registered>, Complaint> {
        let (Self { origin, plugins }, names) = (self, Vec::from_iter(known.iter().map(|plugin| plugin.name)));
        if let Some(name) = plugins.keys().find(|name| !names.contains(&name.as_str())) {
            let names = if names.is_empty() { "none".into() } else { names.join(", ") };
            return Err(format!("{origin}there is no plugin {name:?}; this binary has {names}").into());
        }
        let configure = |Configurable { name, configure }: &Configurable| {
            let registered = match plugins.get(*name).cloned().unwrap_or(Table::new().into()) {
                Value::Table(section) => configure(section),
                _ => Err("it has to be a section".into()),
            };
            let advice = if origin.is_empty() { "; give it a file with --config" } else { "" };
            registered.map_err(|cause| format!("{origin}[plugins.{name}]: {cause}{advice}").into())
        };
        known.iter().map(configure).collect()
    }
}

fn parse<T: DeserializeOwned>(section: Table) -> Result<T, String> {
    if let Ok(nothing) = T::deserialize(UnitDeserializer::<toml::de::Error>::new()) {
        match section.keys().next() {
            None => return Ok(nothing),
            Some(key) if size_of::<T>() == 0 => return Err(format!("unknown key {key:?}; it has no settings")),
            Some(_) => {}
        }
    }
    let mut unknown = None;
    let mut note = |path: serde_ignored::Path| _ = unknown.get_or_insert(path.to_string());
    let parsed = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(Value::Table(section), &mut note));
    // A misspelt key also makes the right one missing, and is the better clue.
    if let Some(key) = unknown {
        return Err(format!("unknown key {key:?}"));
    }
    parsed.map_err(|error| match (error.path().to_string(), error.inner().message()) {
        (key, cause) if let Some((_, expected)) = cause.rsplit_once(", expected ") => {
            format!("{key:?} has to be {expected}")
        }
        (key, cause) if key == "." => cause.into(),
        (key, cause) => format!("{key:?}: {cause}"),
    })
}
