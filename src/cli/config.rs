//! The configuration file. Its values may be secrets, so no error quotes one.

use super::CliError;
use super::options::ServeOptions;
use crate::auth::{Backends, Sections};
use crate::plugin::Plugin;
use crate::text;
use clap::{Arg, Args};
use lockstep_actors::plugin::Registered;
use serde::de::DeserializeOwned;
use serde::de::value::UnitDeserializer;
use std::path::{Path, PathBuf};
use toml::{Table, Value};

const FILE_BYTES_MAX: usize = 16 << 20;

#[derive(Default)]
pub(super) struct Config {
    /// The file's name and a colon, if there is a file.
    origin: String,
    /// The values that the file gives to the flags of `serve`.
    pub settings: Vec<(clap::Id, Vec<String>)>,
    plugins: Table,
    backends: Table,
    directory: PathBuf,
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
    pub fn read(path: Option<&Path>) -> Result<Self, CliError> {
        let Some(path) = path else { return Ok(Self::default()) };
        let (text, origin) = (text::read(path, FILE_BYTES_MAX)?, format!("{}: ", path.display()));
        let mut file: Table = text.parse().map_err(|error: toml::de::Error| {
            let line = text.bytes().take(error.span().map_or(0, |span| span.start)).filter(|it| *it == b'\n').count();
            format!("{origin}line {} is not valid TOML: {}{}", line + 1, error.message(), text::hint(&text, line + 1))
        })?;
        let Value::Table(plugins) = file.remove("plugins").unwrap_or(Table::new().into()) else {
            return Err(format!("{origin}\"plugins\" has to be sections [plugins.NAME]").into());
        };
        let backends = Sections::NAMES.iter().filter_map(|name| file.remove_entry(*name)).collect();
        let (serve, mut settings) = (ServeOptions::augment_args(clap::Command::new("serve")), Vec::new());
        let flags: Vec<_> = serve.get_arguments().filter(|flag| flag.get_id() != "config").collect();
        for (key, value) in file {
            let flag = flags.iter().find(|flag| flag.get_id() == &key.replace('-', "_"));
            let keys = flags.iter().map(|flag| flag.get_id().as_str()).chain(["plugins"]).chain(Sections::NAMES);
            let flag = flag.ok_or_else(|| format!("{origin}{key:?} is not a setting{}", suggestion(&key, keys)))?;
            if settings.iter().any(|(id, _)| id == flag.get_id()) {
                return Err(format!("{origin}{key:?} is there twice, with - and with _").into());
            }
            let values = values_for(flag, value, path).map_err(|cause| format!("{origin}{key:?}: {cause}"))?;
            settings.push((flag.get_id().clone(), values));
        }
        Ok(Self { origin, settings, plugins, backends, directory: path.parent().unwrap_or(path).into() })
    }

    pub fn backends(&self, options: &ServeOptions) -> Result<Backends, CliError> {
        let make =
            |sections: Sections| sections.backends(&options.auth_backends, options.auth_cache_ttl, &self.directory);
        Ok(parse(self.backends.clone()).and_then(make).map_err(|cause| format!("{}{cause}", self.origin))?)
    }

    pub fn plugins(&self, known: &[Configurable]) -> Result<Vec<Registered>, CliError> {
        let (Self { origin, plugins, .. }, names) = (self, Vec::from_iter(known.iter().map(|plugin| plugin.name)));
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

fn suggestion<'a>(key: &str, known: impl Iterator<Item = &'a str>) -> String {
    let key = key.trim().to_lowercase().replace(['-', '.'], "_");
    match text::closest(&key, known) {
        Some(best) => format!("; did you mean {best:?}?"),
        None => "; the keys are the flags of `lockstep serve --help`".into(),
    }
}

/// Returns a key's values as they would be typed after the flag. A relative path starts from the file.
fn values_for(flag: &Arg, value: Value, file: &Path) -> Result<Vec<String>, String> {
    let plain = |value: Value| match value {
        Value::String(text) => Ok(text.trim().to_owned()),
        Value::Integer(number) => Ok(number.to_string()),
        Value::Boolean(flag) => Ok(flag.to_string()),
        _ => Err("it has to be a string, a whole number, or true or false".to_owned()),
    };
    let mut values: Vec<String> = match (value, flag.get_value_delimiter()) {
        (Value::Array(items), Some(_)) => items.into_iter().map(plain).collect::<Result<_, _>>()?,
        (Value::Table(pairs), Some(_)) => {
            let pair = |(name, value): (String, Value)| match value {
                Value::String(address) if address.contains(':') => Ok(format!("{name}={}", address.trim())),
                _ => Err(format!("{name:?} is not given a HOST:PORT; other settings go above the section")),
            };
            pairs.into_iter().map(pair).collect::<Result<_, _>>()?
        }
        (value, _) => vec![plain(value)?],
    };
    for value in &mut values {
        let trial =
            Arg::new("value").value_parser(flag.get_value_parser().clone()).value_delimiter(flag.get_value_delimiter());
        clap::Command::new("").arg(trial).try_get_matches_from(["", "--", value]).map_err(|error| {
            let choices =
                flag.get_value_parser().possible_values().into_iter().flatten().filter(|it| !it.is_hide_set());
            match Vec::from_iter(choices.map(|choice| choice.get_name().to_owned())) {
                choices if choices.is_empty() => {
                    std::error::Error::source(&error).map_or("it is empty".into(), ToString::to_string)
                }
                choices => format!("expected one of {}", choices.join(", ")),
            }
        })?;
        if flag.get_value_names().is_some_and(|names| names.iter().any(|name| name == "FILE" || name == "DIR")) {
            *value = file.parent().unwrap_or(file).join(&value).to_string_lossy().into();
        }
    }
    Ok(values)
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
    let mut note = |path: serde_ignored::Path| _ = unknown.get_or_insert(path.to_string().replace(".?", ""));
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
