//! MQTT's topics and filters, and the routing keys and queues that stand for them.

use crate::Name;
use std::collections::BTreeMap;
use std::ops::Bound::{Included, Unbounded};

pub const TOPIC_EXCHANGE: &str = "amq.topic";

/// A message to [`TOPIC_EXCHANGE`] in which this header is true is retained.
pub const RETAIN_HEADER: &str = "x-mqtt-retain";

/// Gives a message's QoS. Without it, a persistent message has QoS 1 and any other QoS 0.
pub const QOS_HEADER: &str = "x-mqtt-publish-qos";

/// A topic has to fit in a routing key.
pub const TOPIC_BYTES_MAX: usize = 255;

/// A session's queue has the name that RabbitMQ gives it, so that permissions and policies carry over.
const SESSION_PREFIX: &[u8] = b"mqtt-subscription-";
const SESSION_SUFFIX: &[u8] = b"qos1";
pub const CLIENT_ID_BYTES_MAX: usize = 255 - SESSION_PREFIX.len() - SESSION_SUFFIX.len();

const SHARE: &[u8] = b"$share/";
const SHARED_PREFIX: &[u8] = b"mqtt-shared-";

pub fn levels(topic: &[u8]) -> impl Iterator<Item = &[u8]> {
    topic.split(|byte| *byte == b'/')
}

fn has_wildcard(text: &[u8]) -> bool {
    text.iter().any(|byte| matches!(byte, b'+' | b'#'))
}

fn is_text(text: &[u8]) -> bool {
    (1..=TOPIC_BYTES_MAX).contains(&text.len()) && !text.contains(&0) && str::from_utf8(text).is_ok()
}

pub fn is_topic(topic: &[u8]) -> bool {
    is_text(topic) && !has_wildcard(topic)
}

/// Whether the text can stand for one level of a topic, and for no other.
pub fn is_level(text: &[u8]) -> bool {
    is_topic(text) && !text.contains(&b'/')
}

pub fn is_filter(filter: &[u8]) -> bool {
    let pattern = pattern_of(filter);
    let before_hash = if pattern == b"#" { &[] } else { pattern.strip_suffix(b"/#").unwrap_or(pattern) };
    let is_well_shared =
        |rest: &[u8]| levels(rest).next().is_some_and(is_level) && SHARED_PREFIX.len() + rest.len() <= TOPIC_BYTES_MAX;
    is_text(filter)
        && !pattern.is_empty()
        && levels(before_hash).all(|level| level == b"+" || !has_wildcard(level))
        && filter.strip_prefix(SHARE).is_none_or(is_well_shared)
}

pub fn is_shared(filter: &[u8]) -> bool {
    filter.starts_with(SHARE)
}

/// A filter without the name under which it is shared.
pub fn pattern_of(filter: &[u8]) -> &[u8] {
    let Some(rest) = filter.strip_prefix(SHARE) else { return filter };
    rest.splitn(2, |byte| *byte == b'/').nth(1).unwrap_or_default()
}

/// Swaps `/` with `.`, and a level `+` with `*`. A swap loses nothing, so a dot in a topic comes back as it was.
fn swapped(text: &[u8], separator: u8) -> Vec<u8> {
    let (other, mut out) = (if separator == b'/' { b'.' } else { b'/' }, Vec::with_capacity(text.len() + 1));
    for level in text.split(|byte| *byte == separator) {
        match level {
            b"+" => out.push(b'*'),
            b"*" => out.push(b'+'),
            _ => out.extend(level.iter().map(|byte| if *byte == other { separator } else { *byte })),
        }
        out.push(other);
    }
    out.pop();
    out
}

/// The routing key of a topic, or the binding key of a pattern.
pub fn key_of(topic: &[u8]) -> Vec<u8> {
    swapped(topic, b'/')
}

pub fn topic_of(key: &[u8]) -> Vec<u8> {
    swapped(key, b'.')
}

pub fn session_queue(client: &[u8]) -> Name {
    [SESSION_PREFIX, client, SESSION_SUFFIX].concat()[..].into()
}

/// The client whose session a queue of this name would belong to.
pub fn client_of(queue: &[u8]) -> Option<&[u8]> {
    queue.strip_prefix(SESSION_PREFIX)?.strip_suffix(SESSION_SUFFIX)
}

pub fn is_subscription_queue(queue: &[u8]) -> bool {
    client_of(queue).is_some() || queue.starts_with(SHARED_PREFIX)
}

/// The queue that gets the messages of a client's subscription.
pub fn queue_of(client: &[u8], filter: &[u8]) -> Name {
    filter.strip_prefix(SHARE).map_or_else(|| session_queue(client), |rest| [SHARED_PREFIX, rest].concat()[..].into())
}

/// A wildcard at the start of a pattern does not match a topic that begins with `$`.
pub fn matches(pattern: &[u8], topic: &[u8]) -> bool {
    if topic.starts_with(b"$") && has_wildcard(pattern.get(..1).unwrap_or_default()) {
        return false;
    }
    let mut rest = levels(topic);
    for wanted in levels(pattern) {
        if wanted == b"#" {
            return true;
        } else if !rest.next().is_some_and(|level| wanted == b"+" || wanted == level) {
            return false;
        }
    }
    rest.next().is_none()
}

/// The values of the patterns that match a topic. It follows only the prefixes that some pattern has, as a trie would.
pub fn matching<'a, V>(patterns: &'a BTreeMap<Name, V>, topic: &[u8]) -> Vec<&'a V> {
    let has_prefix = |prefix: &Vec<u8>| {
        patterns
            .range::<[u8], _>((Included(&prefix[..]), Unbounded))
            .next()
            .is_some_and(|(it, _)| it.starts_with(prefix))
    };
    let (mut prefixes, mut ends) = (vec![Vec::new()], vec![b"#".to_vec()]);
    for level in levels(topic) {
        let longer = prefixes.iter().flat_map(|prefix| [level, b"+"].map(|next| [prefix, next].concat()));
        let reached = Vec::from_iter(longer.filter(has_prefix));
        prefixes = reached.iter().map(|path| [path, &b"/"[..]].concat()).collect();
        ends.extend(prefixes.iter().map(|prefix| [prefix, &b"#"[..]].concat()).chain(reached));
    }
    ends.iter().filter(|it| matches(it, topic)).filter_map(|it| patterns.get(&it[..])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_topic_comes_back_from_its_routing_key() {
        for (topic, key) in [("a/b", "a.b"), ("v1.0/b", "v1/0.b"), ("+/#", "*.#"), ("*/a*", "+.a*"), ("/", ".")] {
            assert_eq!((key_of(topic.as_bytes()), topic_of(key.as_bytes())), (key.into(), topic.into()));
        }
    }

    #[test]
    fn a_filter_has_wildcards_only_as_whole_levels() {
        for good in ["#", "+", "a/+/b", "/#", "//", "$share/g/#", "$share"] {
            assert!(is_filter(good.as_bytes()), "{good}");
        }
        for bad in ["", "a#", "#/a", "a/+b", "$share/g", "$share//a", "$share/+/a", "$share/g/", "a\0"] {
            assert!(!is_filter(bad.as_bytes()), "{bad}");
        }
    }

    #[test]
    fn the_search_finds_the_patterns_that_match_one_by_one() {
        let mut random = fastrand::Rng::with_seed(5);
        let mut draw = |words: &[&str]| {
            Name::from(Vec::from_iter((0..random.usize(1..4)).map(|_| words[random.usize(..words.len())])).join("/"))
        };
        for _ in 0..200 {
            let patterns = (0..12).map(|_| draw(&["a", "a-", "", "$s", "+", "#"])).filter(|it| is_filter(it));
            let patterns = BTreeMap::from_iter(patterns.map(|it| (it.clone(), it)));
            let topic = draw(&["a", "a-", "", "$s"]);
            let mut found = matching(&patterns, &topic);
            found.sort();
            assert_eq!(found, Vec::from_iter(patterns.keys().filter(|it| matches(it, &topic))), "{topic}");
        }
    }
}
