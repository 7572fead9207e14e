//! As much of LDAP (RFC 4511) as a login needs: StartTLS, a simple bind, and a search for the names of entries.
//!
//! It is written here so that a reply has a limit on its size, and is read without recursion. A filter is built as a
//! structure and never as text, so no name can change its meaning.

use crate::auth::remote::{ANSWER_BYTES_MAX, Error};
use crate::client::Stream;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const ENTRIES_MAX: usize = 10_000;

const BOOLEAN: u8 = 0x01;
const INTEGER: u8 = 0x02;
const STRING: u8 = 0x04;
const ENUMERATED: u8 = 0x0a;
const SEQUENCE: u8 = 0x30;
const BIND: u8 = 0x60;
const BIND_RESPONSE: u8 = 0x61;
const SEARCH: u8 = 0x63;
const SEARCH_ENTRY: u8 = 0x64;
const SEARCH_DONE: u8 = 0x65;
const SEARCH_REFERENCE: u8 = 0x73;
const EXTENDED: u8 = 0x77;
const EXTENDED_RESPONSE: u8 = 0x78;
const FIRST_CHOICE: u8 = 0x80;
const ANY_OF: u8 = 0xa1;
const EQUALS: u8 = 0xa3;

const SUCCESS: u8 = 0;
const NO_SUCH_OBJECT: u8 = 32;
const INVALID_NAME: u8 = 34;
const INVALID_CREDENTIALS: u8 = 49;

const MALFORMED: &str = "its reply is malformed";

pub(super) struct Client {
    pub stream: Box<dyn Stream>,
    last_id: u8,
}

impl Client {
    pub fn new(stream: Box<dyn Stream>) -> Self {
        Self { stream, last_id: 0 }
    }

    pub async fn ask_for_tls(&mut self) -> Result<(), Error> {
        self.send(element(EXTENDED, &[&element(FIRST_CHOICE, &[b"1.3.6.1.4.1.1466.20037"])])).await?;
        let reply = self.receive().await?;
        outcome(&reply, EXTENDED_RESPONSE, &[]).map(drop)
    }

    /// Returns whether the password is right. It must not be empty, since that asks for an anonymous bind.
    pub async fn bind(&mut self, name: &str, password: &[u8]) -> Result<bool, Error> {
        self.send(element(BIND, &[&element(INTEGER, &[&[3]]), &text(name), &element(FIRST_CHOICE, &[password])]))
            .await?;
        outcome(&self.receive().await?, BIND_RESPONSE, &[INVALID_CREDENTIALS, INVALID_NAME, NO_SUCH_OBJECT])
    }

    /// Returns the names of the entries at or below `base` in which any of these attributes has its value.
    pub async fn search(&mut self, base: &str, any_of: &[(&str, &str)]) -> Result<Vec<String>, Error> {
        let terms = Vec::from_iter(any_of.iter().map(|(name, value)| element(EQUALS, &[&text(name), &text(value)])));
        // The whole subtree, no aliases, the server's own limits, and no attributes.
        let options = [(ENUMERATED, 2), (ENUMERATED, 0), (INTEGER, 0), (INTEGER, 0), (BOOLEAN, 0)];
        let options = options.map(|(tag, value)| [tag, 1, value]);
        let (filter, attributes) = (element(ANY_OF, &[&terms.concat()]), element(SEQUENCE, &[&text("1.1")]));
        self.send(element(SEARCH, &[&text(base), options.as_flattened(), &filter, &attributes])).await?;
        let mut names = Vec::new();
        for _ in 0..=ENTRIES_MAX {
            match self.receive().await? {
                (SEARCH_ENTRY, entry) => names.push(String::from_utf8(take(&mut &entry[..], STRING)?.into())?),
                (SEARCH_REFERENCE, _) => {}
                done => return outcome(&done, SEARCH_DONE, &[NO_SUCH_OBJECT]).and(Ok(names)),
            }
            if names.iter().map(String::len).sum::<usize>() > ANSWER_BYTES_MAX {
                break;
            }
        }
        Err(format!("a search finds more than the limit of {ENTRIES_MAX} entries or {ANSWER_BYTES_MAX} bytes").into())
    }

    async fn send(&mut self, operation: Vec<u8>) -> Result<(), Error> {
        self.last_id = self.last_id % 127 + 1;
        self.stream.write_all(&element(SEQUENCE, &[&element(INTEGER, &[&[self.last_id]]), &operation])).await?;
        Ok(self.stream.flush().await?)
    }

    /// Returns the tag and the content of the next reply.
    async fn receive(&mut self) -> Result<(u8, Vec<u8>), Error> {
        let mut head = vec![self.stream.read_u8().await?, self.stream.read_u8().await?];
        head.resize(2 + if head[1] < 0x80 { 0 } else { usize::from(head[1] & 0x7f) }, 0);
        self.stream.read_exact(&mut head[2..]).await?;
        let length = take_head(&mut &head[..], SEQUENCE)?;
        if length > ANSWER_BYTES_MAX {
            return Err(format!("its reply is larger than the limit of {ANSWER_BYTES_MAX} bytes").into());
        }
        let mut message = vec![0; length];
        self.stream.read_exact(&mut message).await?;
        let input = &mut &message[..];
        let (id, tag) = (take(input, INTEGER)?, *input.first().ok_or(MALFORMED)?);
        if id == [self.last_id] { Ok((tag, take(input, tag)?.into())) } else { Err("it has ended the session".into()) }
    }
}

/// Returns whether the result is a success. A code that is not among `refusals` is an error.
fn outcome((tag, result): &(u8, Vec<u8>), expected: u8, refusals: &[u8]) -> Result<bool, Error> {
    let input = &mut &result[..];
    match (take(input, ENUMERATED)?, take(input, STRING)?, take(input, STRING)?) {
        _ if *tag != expected => Err(MALFORMED.into()),
        (&[code], ..) if code == SUCCESS || refusals.contains(&code) => Ok(code == SUCCESS),
        (code, _, reason) => {
            Err(format!("it answers with the code {code:?}: {:.200}", String::from_utf8_lossy(reason)).into())
        }
    }
}

fn element(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let content = parts.concat();
    match u8::try_from(content.len()) {
        Ok(length @ ..0x80) => [&[tag, length], &content[..]].concat(),
        _ => [&[tag, 0x84][..], &(content.len() as u32).to_be_bytes(), &content].concat(),
    }
}

fn text(text: &str) -> Vec<u8> {
    element(STRING, &[text.as_bytes()])
}

fn take_head(input: &mut &[u8], tag: u8) -> Result<usize, Error> {
    match *input.split_off(..2).ok_or(MALFORMED)? {
        [found, length @ 0..=0x7f] if found == tag => Ok(length.into()),
        [found, count @ 0x81..=0x84] if found == tag => {
            let bytes = input.split_off(..usize::from(count & 0x7f)).ok_or(MALFORMED)?;
            Ok(bytes.iter().fold(0, |length, byte| length << 8 | usize::from(*byte)))
        }
        _ => Err(MALFORMED.into()),
    }
}

fn take<'a>(input: &mut &'a [u8], tag: u8) -> Result<&'a [u8], Error> {
    let length = take_head(input, tag)?;
    Ok(input.split_off(..length).ok_or(MALFORMED)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn bind_answered_with(reply: &[u8]) -> Result<bool, String> {
        let (near, mut far) = tokio::io::duplex(1024);
        far.write_all(reply).await.unwrap();
        far.shutdown().await.unwrap();
        Client::new(Box::new(near)).bind("ann", b"secret").await.map_err(|error| error.to_string())
    }

    #[tokio::test]
    async fn only_a_whole_reply_that_says_success_accepts_a_bind() {
        let success = [0x30, 12, 2, 1, 1, 0x61, 7, 0x0a, 1, 0, 4, 0, 4, 0];
        assert_eq!(bind_answered_with(&success).await, Ok(true));
        for place in 0..success.len() {
            assert!(bind_answered_with(&success[..place]).await.is_err());
            for bit in 0..8 {
                let mut changed = success;
                changed[place] ^= 1 << bit;
                assert_ne!(bind_answered_with(&changed).await, Ok(true), "{changed:?}");
            }
        }
        let oversized = bind_answered_with(&[0x30, 0x84, 0x7f, 0, 0, 0]).await;
        assert_eq!(oversized.unwrap_err(), "its reply is larger than the limit of 1048576 bytes");
    }
}
