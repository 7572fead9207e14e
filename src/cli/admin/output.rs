//! Printing tables and JSON, and saving files that only their owner can read.

use super::{CliError, Done};
pub(super) use crate::client::api::rows;
use crate::clock::wall_millis;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use lockstep_protocol::Name;
use serde_json::Value;
use std::fs::File;
use std::io::{BufWriter, Write, stdout};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// A heading, and a JSON pointer into a row.
pub(super) type Column = (&'static str, &'static str);

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Lists")]
pub(in crate::cli) struct View {
    /// Only the rows that have this text in some column, in any case
    #[arg(long = "filter", global = true, value_name = "TEXT")]
    wanted: Option<String>,
    /// Sort by the column with this heading. Numbers come largest first
    #[arg(long, global = true, value_name = "HEADING")]
    sort: Option<String>,
    /// Turn the order round
    #[arg(long, global = true)]
    reverse: bool,
}

impl View {
    pub fn arrange(&self, list: &Value, columns: &[Column]) -> Result<Value, CliError> {
        let Some(all) = list.as_array() else { return Ok(list.clone()) };
        let wanted = self.wanted.as_ref().map(|text| text.to_lowercase());
        let has = |row: &Value, text: &String| {
            columns.iter().any(|(_, pointer)| cell(at(row, pointer)).to_lowercase().contains(text))
        };
        let mut rows = Vec::from_iter(all.iter().filter(|row| wanted.as_ref().is_none_or(|text| has(row, text))));
        if let Some(heading) = &self.sort {
            let (_, pointer) = column_named(heading, columns)?;
            let number = |row: &Value| at(row, pointer).as_f64().unwrap_or(f64::NEG_INFINITY);
            rows.sort_by(|left, right| {
                number(right)
                    .total_cmp(&number(left))
                    .then_with(|| cell(at(left, pointer)).cmp(&cell(at(right, pointer))))
            });
        }
        if self.reverse {
            rows.reverse();
        }
        Ok(rows.into_iter().cloned().collect())
    }
}

pub(super) fn column_named(heading: &str, columns: &[Column]) -> Result<Column, CliError> {
    let found = columns.iter().find(|(known, _)| known.eq_ignore_ascii_case(&heading.replace(['-', '_'], " ")));
    let known = || Vec::from_iter(columns.iter().map(|(known, _)| known.to_lowercase().replace(' ', "-"))).join(", ");
    Ok(*found.ok_or_else(|| format!("--sort has to be one of {}", known()))?)
}

fn at<'a>(row: &'a Value, pointer: &str) -> &'a Value {
    row.pointer(pointer).unwrap_or(&Value::Null)
}

/// Adds to each row, under `key`, the whole seconds that `millis` finds in it.
pub(super) fn add_seconds(list: &mut Value, key: &str, millis: impl Fn(&Value) -> Option<u64>) {
    for row in list.as_array_mut().into_iter().flatten() {
        if let Some(millis) = millis(row) {
            row[key] = (millis / 1000).into();
        }
    }
}

/// The milliseconds that have passed since a time of the API's.
pub(super) fn since(time: &Value) -> Option<u64> {
    Some(wall_millis().saturating_sub(time.as_u64()?))
}

/// Returns a progress bar, which shows only on a terminal.
pub(super) fn bar(doing: &'static str, amounts: &str, length: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{doing:<9} {{wide_bar}} {amounts}, {{eta}} left"))
        .expect("it is well formed");
    ProgressBar::new(length).with_style(style)
}

/// Shows that work of unknown length is going on, until the result is dropped.
pub(super) fn spinner(doing: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {prefix} {msg} ({elapsed})").expect("it is well formed");
    let spinner = ProgressBar::new_spinner().with_style(style).with_prefix(doing).with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(std::time::Duration::from_millis(200));
    spinner
}

pub(super) fn json(value: &Value) -> Done {
    Ok(stdout().write_all(format!("{value:#}\n").as_bytes())?)
}

/// Prints a table, with numbers aligned to the right.
pub(super) fn table(rows: &Value, columns: &[Column]) -> Done {
    let rows = rows.as_array().map_or(std::slice::from_ref(rows), Vec::as_slice);
    let laid_out = columns.iter().map(|(heading, pointer)| {
        let values = || rows.iter().map(|row| at(row, pointer));
        let cells: Vec<_> = [heading.to_string()].into_iter().chain(values().map(cell)).collect();
        (cells.iter().map(|cell| cell.chars().count()).max().unwrap_or(0), values().any(Value::is_number), cells)
    });
    let (laid_out, mut out) = (Vec::from_iter(laid_out), BufWriter::new(stdout().lock()));
    for line in 0..=rows.len() {
        let cells = laid_out.iter().map(|(width, is_number, cells)| {
            let padding = " ".repeat(width - cells[line].chars().count());
            if *is_number { padding + &cells[line] } else { cells[line].clone() + &padding }
        });
        writeln!(out, "{}", Vec::from_iter(cells).join("  ").trim_end())?;
    }
    Ok(out.flush()?)
}

/// Formats a value, with control characters escaped so that a name cannot send commands to the terminal.
pub(super) fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::Bool(flag) => if *flag { "yes" } else { "no" }.into(),
        Value::String(text) if text.is_empty() => "\"\"".into(),
        Value::String(text) => Name::from(text.as_str()).to_string(),
        Value::Array(items) if items.is_empty() => "-".into(),
        Value::Object(fields) if fields.is_empty() => "-".into(),
        Value::Array(items) => Vec::from_iter(items.iter().map(cell)).join(","),
        Value::Object(fields) if fields.values().all(Value::is_number) => {
            Vec::from_iter(fields.iter().map(|(name, number)| format!("{}={number}", Name::from(name.as_str()))))
                .join(",")
        }
        other => Name::from(other.to_string()).to_string(),
    }
}

/// Replaces a file once the new one is whole and synced. It holds password hashes, so only its owner can read it.
pub(in crate::cli) fn save<T>(
    path: &Path,
    write: impl FnOnce(&mut File) -> Result<T, CliError>,
) -> Result<T, CliError> {
    let (partial, cannot) =
        (path.with_added_extension("partial"), |error| format!("cannot write {}: {error}", path.display()));
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return Err(format!("{} is not a regular file", path.display()).into());
    }
    let _ = std::fs::remove_file(&partial);
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&partial).map_err(cannot)?;
    let saved = write(&mut file).and_then(|result| {
        file.sync_all().and_then(|()| std::fs::rename(&partial, path)).map_err(cannot)?;
        File::open(std::path::absolute(path)?.parent().unwrap_or(path))?.sync_all()?;
        Ok(result)
    });
    saved.inspect_err(|_| _ = std::fs::remove_file(&partial))
}
