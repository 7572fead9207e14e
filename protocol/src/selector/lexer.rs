//! A selector's tokens.

use super::{Arithmetic, Comparison, Dialect, Literal, SyntaxError};

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Token<'a> {
    /// A keyword, or a name.
    Word(&'a str),
    /// A name in quotes or brackets, which may hold any character.
    Quoted(String),
    Literal(Literal),
    Comparison(Comparison),
    Arithmetic(Arithmetic),
    Open,
    Close,
    Comma,
    End,
}

const SYMBOLS: [(&str, Token); 15] = [
    ("<>", Token::Comparison(Comparison::Unequal)),
    ("!=", Token::Comparison(Comparison::Unequal)),
    ("<=", Token::Comparison(Comparison::AtMost)),
    (">=", Token::Comparison(Comparison::AtLeast)),
    ("<", Token::Comparison(Comparison::Less)),
    (">", Token::Comparison(Comparison::Greater)),
    ("=", Token::Comparison(Comparison::Equal)),
    ("+", Token::Arithmetic(Arithmetic::Add)),
    ("-", Token::Arithmetic(Arithmetic::Subtract)),
    ("*", Token::Arithmetic(Arithmetic::Multiply)),
    ("/", Token::Arithmetic(Arithmetic::Divide)),
    ("%", Token::Arithmetic(Arithmetic::Remainder)),
    ("(", Token::Open),
    (")", Token::Close),
    (",", Token::Comma),
];

/// Each token with its offset. The last is [`Token::End`].
pub(super) fn tokens(text: &str, dialect: Dialect) -> Result<Vec<(usize, Token<'_>)>, SyntaxError> {
    let (mut rest, mut tokens) = (text, Vec::new());
    loop {
        rest = rest.trim_ascii_start();
        let at = text.len() - rest.len();
        if rest.is_empty() {
            tokens.push((at, Token::End));
            return Ok(tokens);
        }
        tokens.push((at, next(&mut rest, dialect).map_err(|cause| SyntaxError(at, cause))?));
    }
}

/// All that is beyond ASCII counts as a letter, so that no meaning depends on the version of Unicode.
fn is_in_word(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '_' | '$' | '.') || !character.is_ascii()
}

fn next<'a>(rest: &mut &'a str, dialect: Dialect) -> Result<Token<'a>, String> {
    match (rest.as_bytes(), dialect) {
        ([b'\'', ..], _) => Ok(Token::Literal(Literal::Text(quoted(rest, '\'')?.into()))),
        ([b'"', ..], Dialect::Sql) => Ok(Token::Literal(Literal::Text(quoted(rest, '"')?.into()))),
        ([b'"', ..], Dialect::Jms) => quoted(rest, '"').map(Token::Quoted),
        ([b'[', ..], Dialect::Sql) => Ok(Token::Quoted(quoted(rest, ']')?.replace("[[", "["))),
        ([b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..], _) => {
            let text = take_number(rest);
            number(text, dialect).map(Token::Literal).ok_or_else(|| format!("'{text}' is not a number"))
        }
        _ if rest.starts_with(is_in_word) => Ok(Token::Word(take(rest, rest.find(|it| !is_in_word(it))))),
        _ => {
            let symbol = SYMBOLS.into_iter().find(|(symbol, _)| rest.starts_with(symbol));
            let (symbol, token) = symbol.ok_or_else(|| format!("'{}' has no meaning here", &rest[..1]))?;
            take(rest, Some(symbol.len()));
            Ok(token)
        }
    }
}

/// Takes so many bytes, or else all.
fn take<'a>(rest: &mut &'a str, len: Option<usize>) -> &'a str {
    let taken;
    (taken, *rest) = rest.split_at(len.unwrap_or(rest.len()));
    taken
}

/// Takes what stands between an opening mark and `end`. Twice `end` stands for itself.
fn quoted(rest: &mut &str, end: char) -> Result<String, String> {
    let mut text = String::new();
    loop {
        let (part, after) = rest[1..].split_once(end).ok_or_else(|| format!("the closing {end} is missing"))?;
        (text, *rest) = (text + part, after);
        if !after.starts_with(end) {
            return Ok(text);
        }
        text.push(end);
    }
}

fn take_number<'a>(rest: &mut &'a str) -> &'a str {
    let is_hexadecimal = rest.starts_with("0x") || rest.starts_with("0X");
    let is_sign = |at: usize, it| matches!(it, '+' | '-') && !is_hexadecimal && rest[..at].ends_with(['e', 'E']);
    let end = rest.char_indices().find(|(at, it)| !is_in_word(*it) && !is_sign(*at, *it));
    take(rest, end.map(|(at, _)| at))
}

/// Reads a number as Java writes it. In an SQL filter, hexadecimal digits are bytes.
fn number(text: &str, dialect: Dialect) -> Option<Literal> {
    let whole = text.strip_suffix(['l', 'L']).unwrap_or(text);
    if let Some(digits) = whole.strip_prefix("0x").or(whole.strip_prefix("0X")) {
        let byte = |at| u8::from_str_radix(digits.get(at..at + 2)?, 16).ok();
        return match dialect {
            Dialect::Jms => u64::from_str_radix(digits, 16).ok().map(|bits| Literal::Integer(bits as i64)),
            Dialect::Sql => (0..digits.len()).step_by(2).map(byte).collect::<Option<_>>().map(Literal::Text),
        };
    }
    let radix = if dialect == Dialect::Jms && whole.starts_with('0') { 8 } else { 10 };
    match (whole.bytes().all(|it| it.is_ascii_digit()), text.strip_suffix(['f', 'F'])) {
        // The magnitude of the least integer, and an unsigned long, need the range of a float.
        (true, _) => u64::from_str_radix(whole, radix)
            .ok()
            .map(|it| i64::try_from(it).map_or(Literal::Float(it as f64), Literal::Integer)),
        (_, Some(single)) => single.parse::<f32>().ok().map(|it| Literal::Float(it.into())),
        _ => text.strip_suffix(['d', 'D']).unwrap_or(text).parse().ok().map(Literal::Float),
    }
}
