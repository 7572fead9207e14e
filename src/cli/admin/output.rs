//! Printing tables and JSON, and saving files that only their owner can read.

use super::{CliError, Client, Done};
use lockstep_protocol::Name;
use serde_json::Value;
use std::fs::File;
use std::io::{BufWriter, Write, stdout};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// A heading, and a JSON pointer into a row.
pub(super) type Column = (&'static str, &'static str);

impl Client {
    pub fn list(&self, path: &[&str], columns: &[Column]) -> Done {
        self.show(&self.get(path)?, columns)
    }

    pub fn show(&self, rows: &Value, columns: &[Column]) -> Done {
        if self.wants_json { json(rows) } else { table(rows, columns) }
    }

    /// Prints what was done, unless the output is JSON.
    pub fn report(&self, sentence: impl Into<Name>) -> Done {
        if self.wants_json { Ok(()) } else { Ok(writeln!(stdout(), "{}", sentence.into())?) }
    }
}

pub(super) fn rows(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub(super) fn json(value: &Value) -> Done {
    Ok(stdout().write_all(format!("{value:#}\n").as_bytes())?)
}

/// Prints a table, with numbers aligned to the right.
pub(super) fn table(rows: &Value, columns: &[Column]) -> Done {
    let rows = rows.as_array().map_or(std::slice::from_ref(rows), Vec::as_slice);
    let laid_out = columns.iter().map(|(heading, pointer)| {
        let values = || rows.iter().map(|row| row.pointer(pointer).unwrap_or(&Value::Null));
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
