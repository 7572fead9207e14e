//! AMQP's short strings, which clients fill with any bytes.

use rkyv::{Archive, Deserialize, Serialize};
use std::{borrow::Borrow, fmt, ops::Deref};

/// A name, routing key or tag. It displays with control characters escaped, so it is safe in a log line.
#[derive(Archive, Serialize, Deserialize, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
#[rkyv(derive(PartialEq, Eq, PartialOrd, Ord))]
pub struct Name(Vec<u8>);

/// In a name's text, this and two hexadecimal digits stand for a byte that is not UTF-8.
const ESCAPE: char = char::REPLACEMENT_CHARACTER;

impl Name {
    /// A text that no other name has, from which [`Self::from_text`] restores the name.
    pub fn to_text(&self) -> String {
        let escaped = |bytes: &[u8]| String::from_iter(bytes.iter().map(|byte| format!("{ESCAPE}{byte:02X}")));
        let mut text = String::new();
        for chunk in self.0.utf8_chunks() {
            let mut parts = chunk.valid().split(ESCAPE);
            text.extend(parts.next());
            for part in parts {
                let escape = ESCAPE.to_string();
                text += &if escaped_byte(part).is_some() { escaped(escape.as_bytes()) } else { escape };
                text += part;
            }
            text += &escaped(chunk.invalid());
        }
        text
    }

    /// RabbitMQ strips line breaks from the names in declarations, which forgives a name that was read from a file.
    pub fn without_line_breaks(&self) -> Self {
        Self(self.0.iter().copied().filter(|byte| !b"\r\n".contains(byte)).collect())
    }

    pub fn from_text(text: &str) -> Self {
        let mut parts = text.split(ESCAPE);
        let mut bytes = Vec::from(parts.next().unwrap_or_default());
        for part in parts {
            match escaped_byte(part) {
                Some((byte, rest)) => bytes.extend([byte].into_iter().chain(rest.bytes())),
                None => bytes.extend(format!("{ESCAPE}{part}").bytes()),
            }
        }
        Self(bytes)
    }
}

/// The byte that the text after an escape begins with, and the rest.
fn escaped_byte(text: &str) -> Option<(u8, &str)> {
    let (digits, rest) = text.split_at_checked(2)?;
    u8::from_str_radix(digits, 16).ok().filter(|byte| !byte.is_ascii()).map(|byte| (byte, rest))
}

impl Deref for Name {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl Borrow<[u8]> for Name {
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

impl From<&[u8]> for Name {
    fn from(bytes: &[u8]) -> Self {
        Self(bytes.to_vec())
    }
}

impl From<&str> for Name {
    fn from(text: &str) -> Self {
        text.as_bytes().into()
    }
}

impl From<String> for Name {
    fn from(text: String) -> Self {
        Self(text.into_bytes())
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Text is shown as it is, since it may be the text of another name.
        std::str::from_utf8(self)
            .map_or_else(|_| self.to_text(), String::from)
            .chars()
            .try_for_each(|c| if c.is_control() { c.escape_default().fmt(f) } else { c.fmt(f) })
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "'{self}'")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_come_back_from_their_text_and_plain_text_stays_as_it_is() {
        let pieces: [&[u8]; 8] =
            [b"caf", b"\xe9", b"E9", b"e", b"9", "\u{fffd}".as_bytes(), "é".as_bytes(), b"\xef\xbf"];
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..5000 {
            let name = Name(Vec::from_iter((0..random.usize(..6)).flat_map(|_| pieces[random.usize(..8)]).copied()));
            assert_eq!(Name::from_text(&name.to_text()), name);
        }
        assert_eq!(Name::from(&b"caf\xe9"[..]).to_text(), "caf\u{fffd}E9");
        assert_eq!(Name::from("é\u{fffd} 50%").to_text(), "é\u{fffd} 50%");
    }
}
