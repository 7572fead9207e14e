//! The patterns of `LIKE`.

use crate::limits::LIKE_STEPS_MAX;

/// So many of a match's steps are one unit of a selector's work.
const STEPS_PER_WORK: u64 = 8;

#[derive(Debug)]
pub(super) struct Pattern(Vec<Part>);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Part {
    Byte(u8),
    OneCharacter,
    AnyCharacters,
}

impl Pattern {
    pub fn new(text: &str, escape: Option<&str>) -> Result<Self, &'static str> {
        let escape = escape.map(|it| it.parse::<char>().or(Err("an ESCAPE is one character"))).transpose()?;
        let (mut characters, mut parts) = (text.chars(), Vec::new());
        while let Some(character) = characters.next() {
            let plain = match character {
                _ if Some(character) == escape => characters.next().ok_or("the pattern ends with its ESCAPE")?,
                '%' | '_' => {
                    parts.push(if character == '%' { Part::AnyCharacters } else { Part::OneCharacter });
                    continue;
                }
                _ => character,
            };
            parts.extend(plain.encode_utf8(&mut [0; 4]).bytes().map(Part::Byte));
        }
        Ok(Self(parts))
    }

    /// Returns `None` if the match takes too many steps. After a mismatch only the last `%` has to take more.
    pub fn matches(&self, text: &[u8], work: &mut u64) -> Option<bool> {
        let after_character =
            |at: usize| at + 1 + text[at + 1..].iter().take(3).take_while(|it| **it & 0xc0 == 0x80).count();
        let (mut part, mut at, mut last_run, mut steps) = (0, 0, None, 0);
        let verdict = loop {
            steps += 1;
            match (self.0.get(part), text.get(at)) {
                _ if steps > LIKE_STEPS_MAX => break None,
                (None, None) => break Some(true),
                (Some(Part::AnyCharacters), _) if part + 1 == self.0.len() => break Some(true),
                (Some(Part::AnyCharacters), _) => (part, last_run) = (part + 1, Some((part + 1, at))),
                (Some(Part::OneCharacter), Some(_)) => (part, at) = (part + 1, after_character(at)),
                (Some(Part::Byte(wanted)), Some(byte)) if wanted == byte => (part, at) = (part + 1, at + 1),
                _ => {
                    let Some((next, end)) = last_run.filter(|(_, end)| *end < text.len()) else { break Some(false) };
                    (part, at) = (next, after_character(end));
                    last_run = Some((part, at));
                }
            }
        };
        *work += steps / STEPS_PER_WORK;
        verdict
    }
}
