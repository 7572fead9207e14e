//! Moving each queue's messages with a shovel that deletes itself.
//!
//! The shovels run in the cluster, so an interrupted command breaks off no transfer. The next run finds them by name.

use super::report::Report;
use super::source::{Queue, Source};
use super::{Done, Key, full_permission, key_of, number, text};
use crate::client::api::{ApiClient, rows};
use crate::client::{Error, Uri};
use crate::links::SHOVEL;
use lockstep_protocol::Name;
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

/// The user as whom the shovels act. It has no password, and may keep the `user-id` of any message.
const USER: &str = "lockstep-migrate";
/// How the names of the shovels and of their exchanges begin.
const PREFIX: &str = "lockstep-migrate:";

/// Each may hold 64 MiB of messages in a node's memory.
const SHOVELS_MAX: usize = 16;
/// What a shovel gives back counts towards a quorum queue's delivery limit, so it holds few of those messages.
const QUORUM_PREFETCH: u16 = 32;
/// The time in which a deleted shovel finishes what is on its way.
const STOP_DELAY: Duration = Duration::from_millis(2500);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

pub(super) struct Mover<'a> {
    client: &'a ApiClient,
    source: &'a Source,
    /// The queues whose messages may have another routing key than the queue's name.
    keyed: BTreeSet<Key>,
    timeout: Duration,
}

/// One queue's shovel, as it was last seen.
struct Move {
    queue: Queue,
    link: Value,
    /// What it has forwarded during this run.
    moved: u64,
    /// When it last moved one of the messages that the queue had at the start, and when it last moved any.
    advanced: Instant,
    active: Instant,
    may_have_repeated: bool,
}

impl<'a> Mover<'a> {
    pub fn new(client: &'a ApiClient, source: &'a Source, file: &Value, timeout: Duration) -> Self {
        let others = BTreeSet::from_iter(rows(&file["exchanges"]).filter(|it| it["type"] != "direct").map(key_of));
        let keyed = rows(&file["bindings"]).filter(|it| it["destination_type"] == "queue").filter_map(|binding| {
            let [host, exchange, queue] = ["vhost", "source", "destination"].map(|key| text(&binding[key]).to_owned());
            let is_standard = exchange.starts_with("amq.") && exchange != "amq.direct";
            let is_direct = !is_standard && !others.contains(&(host.clone(), exchange));
            (!is_direct || binding["routing_key"] != queue).then_some((host, queue))
        });
        Self { client, source, keyed: keyed.collect(), timeout }
    }

    /// Returns the virtual host and the name of a queue's shovel.
    pub fn name_for(&self, (host, queue): &Key) -> Key {
        // A declaration would drop a line break from the name.
        match format!("{PREFIX}{queue}") {
            name if name.len() <= 255 && !name.contains(char::is_control) => (host.clone(), name),
            _ => (host.clone(), format!("{PREFIX}{:08x}-{}", crc32fast::hash(queue.as_bytes()), queue.len())),
        }
    }

    /// Returns the status of the shovels that this run or an earlier one has started.
    pub fn under_way(&self) -> Result<BTreeMap<Key, Value>, Error> {
        let links = self.client.get(&["links"])?;
        let own = rows(&links).filter(|link| link["kind"] == SHOVEL && text(&link["name"]).starts_with(PREFIX));
        Ok(own.map(|link| (key_of(link), link.clone())).collect())
    }

    /// Moves the queues' messages. Returns the queues that were given up, with the reasons.
    pub fn run(&self, mut due: Vec<Queue>, report: &mut Report) -> Result<BTreeMap<Key, String>, Error> {
        let (mut moves, mut given_up) = (Vec::<Move>::new(), BTreeMap::new());
        report.begin(due.iter().map(|queue| queue.ready).sum())?;
        self.add_user(&due)?;
        due.reverse();
        while !due.is_empty() || !moves.is_empty() {
            let mut links = self.under_way()?;
            for mut it in std::mem::take(&mut moves) {
                let (name, before) = (self.name_for(&it.queue.key), it.moved);
                let link = links.remove(&name);
                let is_finished = link.is_none();
                match link {
                    Some(link) => it.follow(link),
                    // A shovel from Lockstep ends at the queue's length at once, and so before its last count is seen.
                    None if self.source.is_lockstep() => it.moved = it.moved.max(it.queue.ready),
                    None => {}
                }
                report.advance(it.moved - before, it.link["state"] == "blocked")?;
                match it.verdict(self.timeout).filter(|_| !is_finished) {
                    None if !is_finished => {
                        moves.push(it);
                        continue;
                    }
                    None => {}
                    Some(reason) => {
                        self.stop(&name)?;
                        // The rest of the virtual host would wait as long for the same error.
                        let is_alike = |queue: &mut Queue| queue.key.0 == name.0 && reason.contains("cannot connect");
                        given_up.extend(due.extract_if(.., is_alike).map(|queue| (queue.key, reason.clone())));
                        given_up.insert(it.queue.key.clone(), reason);
                    }
                }
                report.moved(&it.queue.key, it.moved);
                if it.may_have_repeated {
                    report
                        .warn(&it.queue.key, "its shovel had to start again, so some messages may have arrived twice");
                }
            }
            while moves.len() < SHOVELS_MAX
                && let Some(queue) = due.pop()
            {
                let link = links.remove(&self.name_for(&queue.key));
                moves.push(Move::new(link.map_or_else(|| self.start(&queue), Ok)?, queue));
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        if !given_up.is_empty() {
            std::thread::sleep(STOP_DELAY);
        }
        Ok(given_up)
    }

    fn add_user(&self, queues: &[Queue]) -> Done {
        // Only an administrator's link may read the files that a URI names.
        let tls = Uri::parse(&self.source.uri_of("/"))?.tls.unwrap_or_default();
        let reads_files = tls.authority.is_some() || tls.certificate.is_some();
        let tags = if reads_files { "impersonator,administrator" } else { "impersonator" };
        let hosts = BTreeSet::from_iter(queues.iter().map(|queue| &queue.key.0));
        let file = json!({
            "users": [{ "name": USER, "password_hash": "", "tags": tags }],
            "permissions": Value::from_iter(hosts.into_iter().map(|host| full_permission(USER, host))),
        });
        self.client.post(&["definitions"], file).map(drop)
    }

    /// Starts a queue's shovel by an import, which is the only way to name its user.
    fn start(&self, queue: &Queue) -> Result<Value, Error> {
        let (host, name) = self.name_for(&queue.key);
        let mut file = json!({ "parameters": [{ "component": SHOVEL, "name": name, "user": USER, "value": {
            "src-uri": self.source.uri_of(&host),
            "src-queue": queue.key.1,
            "src-delete-after": "queue-length",
            "src-prefetch-count": (queue.row["type"] == "quorum" && !self.source.is_lockstep()).then_some(QUORUM_PREFETCH),
            "dest-uri": Uri::text_with_virtual_host("amqp://", &Name::from_text(&host)),
            "dest-predeclared": true,
            "trust-user-id": true,
        }}]});
        // The default exchange would replace the routing keys, by which consumers dispatch and dead letters are routed.
        if self.keyed.contains(&queue.key) {
            file["exchanges"] = json!([{ "name": name, "type": "fanout", "durable": true }]);
            file["bindings"] =
                json!([{ "source": name, "destination": queue.key.1, "destination_type": "queue", "routing_key": "" }]);
            file["parameters"][0]["value"]["dest-exchange"] = name.into();
        } else {
            file["parameters"][0]["value"]["dest-queue"] = queue.key.1.as_str().into();
        }
        self.client.post(&["definitions", &host], file).map(|_| Value::Null)
    }

    fn stop(&self, name: &Key) -> Done {
        match self.client.delete(&["parameters", SHOVEL, &name.0, &name.1]) {
            Err(error) if self.under_way()?.contains_key(name) => Err(error),
            _ => Ok(()),
        }
    }

    /// Removes the exchanges and the user, unless the shovels of another run still need them.
    pub fn clean_up(&self) -> Done {
        let (under_way, exchanges) = (self.under_way()?, self.client.get(&["exchanges"])?);
        for key in rows(&exchanges).map(key_of).filter(|key| key.1.starts_with(PREFIX) && !under_way.contains_key(key))
        {
            self.client.delete(&["exchanges", &key.0, &key.1])?;
        }
        let users = if under_way.is_empty() { self.client.get(&["users"])? } else { Value::Null };
        rows(&users).filter(|user| user["name"] == USER).try_for_each(|_| self.client.delete(&["users", USER]))
    }
}

impl Move {
    fn new(link: Value, queue: Queue) -> Self {
        let now = Instant::now();
        Self { queue, link, moved: 0, advanced: now, active: now, may_have_repeated: false }
    }

    fn follow(&mut self, link: Value) {
        if link["forwarded"].is_null() {
            return;
        }
        // A shovel's counts start again when another node takes it over.
        let (forwarded, before) = (number(&link["forwarded"]), number(&self.link["forwarded"]));
        let is_new = !self.link["epoch"].is_null() && link["epoch"] != self.link["epoch"];
        let more = if is_new { forwarded } else { forwarded.saturating_sub(before) };
        // A shovel that was deleted during an alarm would leave its unconfirmed messages in both places.
        if more > 0 || link["state"] == "blocked" {
            self.active = Instant::now();
            if self.moved < self.queue.ready {
                self.advanced = self.active;
            }
        }
        // The destination's refusal of a message repeats nothing.
        let is_refusal = text(&link["last_error"]).contains("PRECONDITION_FAILED");
        let has_failed = number(&link["failures"]) > number(&self.link["failures"]) && !is_refusal;
        self.moved += more;
        self.may_have_repeated |= (is_new || has_failed) && forwarded + before > 0 && link["exactly_once"] != true;
        self.link = link;
    }

    /// Returns why to give up, if it is time to.
    fn verdict(&self, timeout: Duration) -> Option<String> {
        if self.active.elapsed() > timeout {
            let error = self.link["last_error"].as_str();
            return Some(error.map_or("its other consumers take all, or it does not deliver".into(), String::from));
        }
        (self.advanced.elapsed() > timeout).then(|| "publishers keep sending to it; stop them".into())
    }
}
