//! Reading text files, and wording error messages.

use std::{borrow::Cow, io::Read, path::Path};

pub(crate) fn read_bytes(path: &Path, bytes_max: usize) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(bytes_max as u64 + 1).read_to_end(&mut bytes));
    read.map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    match bytes.len() > bytes_max {
        true => Err(format!("{} is larger than the limit of {bytes_max} bytes", path.display())),
        false => Ok(bytes),
    }
}

pub(crate) fn read(path: &Path, bytes_max: usize) -> Result<String, String> {
    decode(&read_bytes(path, bytes_max)?).map(Cow::into_owned).map_err(|cause| format!("{}: {cause}", path.display()))
}

/// Decodes UTF-8, or whatever a byte-order mark says.
pub(crate) fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, &'static str> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text),
        _ => Err("it is not text in UTF-8, or in UTF-16 with a byte-order mark; save it as UTF-8"),
    }
}

#[cfg(feature = "cli")]
pub(crate) fn messages(count: u64) -> String {
    counted(count, "message")
}

#[cfg(feature = "cli")]
pub(crate) fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Returns the known word that was probably meant.
#[cfg(feature = "cli")]
pub(crate) fn closest<'a>(word: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let similarity = |known: &str| strsim::jaro_winkler(word, known);
    known.max_by(|left, right| similarity(left).total_cmp(&similarity(right))).filter(|best| similarity(best) > 0.7)
}

/// Returns a suffix for an error about a line, if the line has a character that looks like another.
#[cfg(feature = "cli")]
pub(crate) fn hint(text: &str, line: usize) -> String {
    let odd =
        text.lines().nth(line.saturating_sub(1)).unwrap_or_default().chars().find_map(|character| match character {
            '\u{a0}' | '\u{2000}'..='\u{200d}' | '\u{202f}' | '\u{3000}' | '\u{feff}' => {
                Some((character, "an unusual space"))
            }
            '\u{2018}'..='\u{201f}' => Some((character, "a curly quote")),
            _ => None,
        });
    odd.map_or(String::new(), |(character, what)| format!("; the line has {what}, U+{:04X}", u32::from(character)))
}
