//! Finding, reading and writing frames.

use crate::{Cause, Fault, Name};
use std::borrow::Cow;
use std::collections::BTreeSet;
use std::str::FromStr;

/// The limit on a frame's command and headers. As a table, they have to fit in a frame of AMQP 0-9-1.
pub const HEAD_BYTES_MAX: usize = 64 << 10;
const HEADERS_MAX: usize = 1000;

type Text<'a> = Cow<'a, [u8]>;

#[derive(Debug)]
pub struct Frame<'a> {
    pub command: &'a [u8],
    /// Of a header that is repeated, only the first counts.
    headers: Vec<(Text<'a>, Text<'a>)>,
    pub body: &'a [u8],
}

/// Finds where a frame ends. It keeps its place, so a frame that comes in many pieces is searched only once.
#[derive(Default)]
pub struct Scanner {
    searched: usize,
    /// Where the body begins, and its `content-length` if it has one.
    body: Option<(usize, Option<usize>)>,
}

fn lines(head: &[u8]) -> impl Iterator<Item = &[u8]> {
    let all = head.split(|byte| *byte == b'\n').map(|line| line.strip_suffix(b"\r").unwrap_or(line));
    all.take_while(|line| !line.is_empty())
}

fn malformed<T>(cause: impl Into<String>) -> Result<T, Fault> {
    Err(Cause::FrameError.because(cause))
}

fn number_in<T: FromStr>(name: &str, text: &[u8]) -> Result<T, Fault> {
    let invalid =
        || Cause::SyntaxError.because(format!("header '{name}' is not a valid number: '{}'", Name::from(text)));
    str::from_utf8(text).ok().and_then(|text| text.trim().parse().ok()).ok_or_else(invalid)
}

impl Scanner {
    /// Skips the heart-beats at the front of the input, and returns the next frame's head and body once it is whole.
    pub fn find<'a>(&mut self, input: &mut &'a [u8], body_bytes_max: usize) -> Result<Option<[&'a [u8]; 2]>, Fault> {
        // Some clients end a frame with more than one zero byte.
        *input = &input[input.iter().take_while(|byte| matches!(byte, b'\n' | b'\r' | 0)).count()..];
        let bytes = *input;
        if self.body.is_none() {
            let ends_head = |end: &usize| bytes[..*end].ends_with(b"\n\n") || bytes[..*end].ends_with(b"\n\r\n");
            let Some(start) = (self.searched..=bytes.len().min(HEAD_BYTES_MAX)).find(ends_head) else {
                self.searched = bytes.len();
                let too_long = || malformed(format!("a frame's headers have more than {HEAD_BYTES_MAX} bytes"));
                return if bytes.len() < HEAD_BYTES_MAX { Ok(None) } else { too_long() };
            };
            let length = lines(&bytes[..start]).find_map(|line| line.strip_prefix(b"content-length:"));
            (self.searched, self.body) =
                (start, Some((start, length.map(|it| number_in("content-length", it)).transpose()?)));
        }
        let Some((start, announced)) = self.body else { return Ok(None) };
        let first_zero =
            || bytes[self.searched..].iter().position(|byte| *byte == 0).map(|at| self.searched + at - start);
        let length = announced.or_else(first_zero);
        if length.unwrap_or(bytes.len() - start) > body_bytes_max {
            return malformed(format!("a frame's body is larger than the limit of {body_bytes_max} bytes"));
        }
        self.searched = bytes.len();
        let Some(end) = length.map(|length| start + length).filter(|end| *end < bytes.len()) else { return Ok(None) };
        *self = Self::default();
        if bytes[end] != 0 {
            return malformed("a frame's body is longer than its content-length");
        }
        Ok(Some([&bytes[..start], &bytes[start..end]]))
    }
}

/// The bytes that a frame with this head and body takes.
pub fn wire_len([head, body]: [&[u8]; 2]) -> usize {
    head.len() + body.len() + 1
}

fn unescaped(text: &[u8]) -> Result<Text<'_>, Fault> {
    if !text.contains(&b'\\') {
        return Ok(text.into());
    }
    let (mut bytes, mut out) = (text.iter(), Vec::new());
    while let Some(&byte) = bytes.next() {
        out.push(match (byte == b'\\').then(|| bytes.next()) {
            None => byte,
            Some(Some(b'n')) => b'\n',
            Some(Some(b'r')) => b'\r',
            Some(Some(b'c')) => b':',
            Some(Some(b'\\')) => b'\\',
            Some(_) => return malformed(format!("a header has an unknown escape: '{}'", Name::from(text))),
        });
    }
    Ok(out.into())
}

impl<'a> Frame<'a> {
    /// STOMP 1.0 has no escapes, and its clients put a space behind the colon. A CONNECT is read in that way too.
    pub fn parse([head, body]: [&'a [u8]; 2], minor: u8) -> Result<Self, Fault> {
        let (mut lines, mut headers, mut names) = (lines(head), Vec::new(), BTreeSet::new());
        let command = lines.next().unwrap_or_default();
        for (number, line) in lines.enumerate() {
            let mut parts = line.splitn(2, |byte| *byte == b':');
            let Some((name, value)) = parts.next().zip(parts.next()) else {
                // The line is not shown, since it may be a password.
                return malformed(format!("line {} of a frame is a header without a colon", number + 2));
            };
            if number == HEADERS_MAX {
                return malformed(format!("a frame has more than {HEADERS_MAX} headers"));
            } else if names.insert(name) {
                headers.push(match minor {
                    0 => (name.into(), value.trim_ascii_start().into()),
                    _ => (unescaped(name)?, unescaped(value)?),
                });
            }
        }
        Ok(Self { command, headers, body })
    }

    pub fn headers(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.headers.iter().map(|(name, value)| (&**name, &**value))
    }

    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.headers().find(|(other, _)| *other == name.as_bytes()).map(|(_, value)| value)
    }

    pub fn require(&self, name: &str) -> Result<&[u8], Fault> {
        let missing = || Cause::SyntaxError.because(format!("{} needs the header '{name}'", Name::from(self.command)));
        self.get(name).ok_or_else(missing)
    }

    /// A header that has to fit in a name or a property.
    pub fn short(&self, name: &str) -> Result<Option<&[u8]>, Fault> {
        match self.get(name) {
            Some(value) if value.len() > u8::MAX.into() => {
                Err(Cause::SyntaxError.because(format!("header '{name}' has more than 255 bytes")))
            }
            value => Ok(value),
        }
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>, Fault> {
        self.get(name).map(|text| number_in(name, text)).transpose()
    }

    pub fn flag(&self, name: &str) -> Result<Option<bool>, Fault> {
        let invalid = || Cause::SyntaxError.because(format!("header '{name}' is neither true nor false"));
        let parse = |text: &[u8]| str::from_utf8(text).ok()?.trim().to_ascii_lowercase().parse().ok();
        self.get(name).map(|text| parse(text).ok_or_else(invalid)).transpose()
    }
}

/// The length of the heart-beat or the frame that [`Writer`] has put at the front of these bytes, once all of it is there.
pub fn written_len(bytes: &[u8]) -> Option<usize> {
    if bytes.first()? == &b'\n' {
        return Some(1);
    }
    let head = &bytes[..bytes.windows(2).position(|pair| pair == b"\n\n")? + 2];
    let length = lines(head).last()?.strip_prefix(b"content-length:").and_then(|it| number_in("", it).ok());
    Some(head.len() + length.unwrap_or(0) + 2).filter(|len| *len <= bytes.len())
}

/// A frame that is being written.
pub struct Writer<'a> {
    out: &'a mut Vec<u8>,
    minor: u8,
}

impl<'a> Writer<'a> {
    pub fn begin(out: &'a mut Vec<u8>, minor: u8, command: &str) -> Self {
        out.extend_from_slice(command.as_bytes());
        out.push(b'\n');
        Self { out, minor }
    }

    pub fn header(&mut self, name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> &mut Self {
        self.put_escaped(name.as_ref(), true);
        self.out.push(b':');
        self.put_escaped(value.as_ref(), false);
        self.out.push(b'\n');
        self
    }

    /// What would end a header or the frame is escaped even in a version that has no escape for it.
    fn put_escaped(&mut self, text: &[u8], is_name: bool) {
        for &byte in text {
            match byte {
                b'\n' => self.out.extend_from_slice(b"\\n"),
                b'\r' if self.minor == 2 => self.out.extend_from_slice(b"\\r"),
                b':' if self.minor > 0 || is_name => self.out.extend_from_slice(b"\\c"),
                b'\\' if self.minor > 0 => self.out.extend_from_slice(b"\\\\"),
                0 => self.out.extend_from_slice("\u{fffd}".as_bytes()),
                _ => self.out.push(byte),
            }
        }
    }

    /// Like RabbitMQ, this ends the frame with a line feed, which some clients wait for.
    pub fn finish(&mut self, body: &[u8]) {
        if !body.is_empty() {
            self.header("content-length", body.len().to_string());
        }
        for part in [b"\n", body, b"\0\n"] {
            self.out.extend_from_slice(part);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_read_the_same_in_whatever_pieces_they_come() {
        let mut wire = b"\r\n\nSEND\r\na:1\r\na:2\r\n\r\nplain\0".to_vec();
        Writer::begin(&mut wire, 2, "SEND").header("a", "x:\n\r\\y").finish(b"with\0zero");
        for piece in 1..wire.len() {
            let (mut scanner, mut buffer, mut found) = (Scanner::default(), Vec::new(), Vec::new());
            for bytes in wire.chunks(piece) {
                buffer.extend_from_slice(bytes);
                let mut input = &buffer[..];
                while let Some(parts) = scanner.find(&mut input, 100).unwrap() {
                    let frame = Frame::parse(parts, 2).unwrap();
                    found.push([frame.require("a").unwrap(), frame.body].map(Name::from));
                    input = &input[wire_len(parts)..];
                }
                buffer = input.into();
            }
            assert_eq!(found, [["1", "plain"], ["x:\n\r\\y", "with\0zero"]].map(|it| it.map(Name::from)));
        }
    }
}
