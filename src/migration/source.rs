//! Reading the broker that is being left. Nothing here changes it.

use super::{Done, Key, Options, key_of, number, text};
use crate::client::api::{ApiClient, Flags, Handling, Remote, encoded, rows};
use crate::client::{Client as Amqp, Error, Failure, Greeting, Uri};
use crate::listen::AMQPS;
use lockstep_protocol::Name;
use lockstep_protocol::message::Table;
use lockstep_protocol::wire::amqp091::Method;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use serde_json::Value;
use std::time::{Duration, Instant};

pub(crate) const FLAGS: Flags = Flags {
    url: "--from",
    url_variable: "LOCKSTEP_FROM",
    password_variable: "LOCKSTEP_FROM_PASSWORD",
    ca: "--from-ca",
};

/// RabbitMQ gathers its statistics every 5 s.
const STATISTICS_LAG: Duration = Duration::from_secs(6);
const RECOUNT_DELAY: Duration = Duration::from_secs(1);

pub(super) struct Source {
    api: ApiClient,
    /// The only virtual host to read, if not all.
    vhost: Option<String>,
    pub overview: Value,
    /// The AMQP URI, with the login and without a virtual host.
    uri: String,
    opened: Instant,
}

pub(super) struct Queue {
    pub key: Key,
    /// What the API says about it.
    pub row: Value,
    pub ready: u64,
    pub unacknowledged: u64,
    /// The messages that are neither ready nor with a consumer.
    pub waiting: u64,
    pub consumers: u64,
    /// Why it cannot be reached over AMQP.
    pub error: Option<String>,
}

impl Queue {
    fn of(row: &Value) -> Self {
        let [all, ready, unacknowledged, consumers] =
            ["messages", "messages_ready", "messages_unacknowledged", "consumers"].map(|key| number(&row[key]));
        let waiting = all.saturating_sub(ready + unacknowledged);
        Self { key: key_of(row), row: row.clone(), ready, unacknowledged, waiting, consumers, error: None }
    }

    pub fn is_stream(&self) -> bool {
        self.row["type"] == "stream"
    }

    pub fn is_exclusive(&self) -> bool {
        self.row["exclusive"] == true
    }
}

impl Source {
    pub fn open(options: &Options, handling: Handling) -> Result<Self, Error> {
        let ca = options.from_ca.as_ref().map(std::path::absolute).transpose()?;
        let remote = Remote::new(&FLAGS, &options.from, options.from_password.clone(), ca.clone())?;
        let (host, is_secure, login) = (remote.host().to_owned(), remote.is_secure(), remote.login.clone());
        let api = ApiClient::remote(remote, handling)?;
        let overview = api.get(&["overview"]).map_err(|cause| format!("cannot read the API at --from: {cause}"))?;
        let given = options.from_amqp.as_ref().map(|uri| Ok(uri.trim().into()));
        let mut uri = given.unwrap_or_else(|| listener(&host, is_secure, &overview))?;
        let parsed = Uri::parse(&uri).map_err(|cause| format!("--from-amqp: {cause}"))?;
        if parsed.address.is_none() || parsed.virtual_host.is_some() {
            return Err("--from-amqp needs a host, and no virtual host; choose one with --vhost".into());
        }
        if parsed.login.is_none() {
            let [user, password] = login.each_ref().map(|part| percent_encode(part, NON_ALPHANUMERIC));
            uri = uri.replacen("://", &format!("://{user}:{password}@"), 1);
        }
        if let Some(ca) = ca.filter(|_| parsed.tls.is_some_and(|tls| tls.authority.is_none())) {
            uri = format!(
                "{uri}{}cacertfile={}",
                if uri.contains('?') { '&' } else { '?' },
                encoded(&ca.to_string_lossy())
            );
        }
        Ok(Self { api, vhost: options.vhost.clone(), overview, uri, opened: Instant::now() })
    }

    pub fn is_lockstep(&self) -> bool {
        self.overview["product_name"] == "Lockstep"
    }

    /// Returns the AMQP URI of a virtual host, with the password.
    pub fn uri_of(&self, virtual_host: &str) -> String {
        Uri::text_with_virtual_host(&self.uri, &Name::from_text(virtual_host))
    }

    /// Fails if both URLs lead to one cluster, which shows in a process that both list.
    pub fn refuse_if_same(&self, other: &ApiClient) -> Done {
        if !self.is_lockstep() {
            return Ok(());
        }
        let (own, others) = (self.api.get(&["nodes"])?, other.get(&["nodes"])?);
        let is_same = |(one, other): (&Value, &Value)| {
            let is_as_old = number(&one["uptime"]).abs_diff(number(&other["uptime"])) < 5000;
            one["name"] == other["name"] && one["os_pid"] == other["os_pid"] && is_as_old
        };
        match rows(&own).flat_map(|one| rows(&others).map(move |other| (one, other))).any(is_same) {
            true => Err("--from and --url lead to the same cluster".into()),
            false => Ok(()),
        }
    }

    /// Returns the definitions, or only what the chosen virtual host needs of them.
    pub fn definitions(&self) -> Result<Value, Error> {
        let file = self.api.get(&["definitions"]);
        let mut file =
            file.map_err(|cause| format!("cannot read the definitions, as only an administrator may: {cause}"))?;
        let Some(only) = self.vhost.as_deref() else { return Ok(file) };
        let is_permitted =
            |user: &Value| rows(&file["permissions"]).any(|it| it["user"] == *user && it["vhost"] == only);
        let users = Vec::from_iter(rows(&file["users"]).map(|user| user["name"].clone()).filter(is_permitted));
        for (section, items) in file.as_object_mut().into_iter().flatten() {
            let Value::Array(items) = items else { continue };
            items.retain(|item| match section.as_str() {
                "users" => users.contains(&item["name"]),
                "vhosts" => item["name"] == only,
                "topic_permissions" => item["vhost"] == only && users.contains(&item["user"]),
                _ => item["vhost"] == only,
            });
        }
        if rows(&file["vhosts"]).next().is_none() {
            return Err(format!("there is no vhost '{}' at --from", Name::from(only)).into());
        }
        Ok(file)
    }

    /// Returns each exchange with the number of messages that it delays.
    pub fn delayed(&self) -> Result<Vec<(Key, u64)>, Error> {
        Ok(rows(&self.list("exchanges")?).map(|row| (key_of(row), number(&row["messages_delayed"]))).collect())
    }

    /// Returns the queues, with the counts of the statistics.
    pub fn estimate(&self) -> Result<Vec<Queue>, Error> {
        self.queues(false)
    }

    /// Returns the queues, with their ready messages and consumers as they are now.
    pub fn count(&self) -> Result<Vec<Queue>, Error> {
        self.queues(true)
    }

    /// Counts once the statistics have caught up, since only they tell how many messages consumers hold.
    pub fn count_settled(&self) -> Result<Vec<Queue>, Error> {
        let (lag, began) = (if self.is_lockstep() { Duration::ZERO } else { STATISTICS_LAG }, Instant::now());
        std::thread::sleep(lag.saturating_sub(self.opened.elapsed()));
        loop {
            let queues = self.count()?;
            let agrees = |it: &Queue| it.row["messages"] == it.ready && it.row["messages_ready"] == it.ready;
            if began.elapsed() >= 2 * lag || queues.iter().all(agrees) {
                return Ok(queues);
            }
            std::thread::sleep(RECOUNT_DELAY);
        }
    }

    fn list(&self, kind: &str) -> Result<Value, Error> {
        self.api.hang_up();
        self.api.get(&Vec::from_iter([kind].into_iter().chain(self.vhost.as_deref())))
    }

    fn queues(&self, counts: bool) -> Result<Vec<Queue>, Error> {
        let mut queues = Vec::from_iter(rows(&self.list("queues")?).map(Queue::of));
        queues.sort_by(|left, right| left.key.cmp(&right.key));
        for queues in queues.chunk_by_mut(|left, right| left.key.0 == right.key.0) {
            if let Err(failure) = self.api.runtime.block_on(self.visit(queues, counts)) {
                let advice = match failure.to_string() {
                    it if it.contains("NOT_ALLOWED") => "give the user permission to read in this vhost",
                    _ => "check --from-amqp",
                };
                queues.iter_mut().for_each(|queue| queue.error = Some(format!("{failure}; {advice}")));
            }
        }
        Ok(queues)
    }

    /// Logs in to the virtual host of the queues, and with `counts` asks each for its length.
    async fn visit(&self, queues: &mut [Queue], counts: bool) -> Result<(), Failure> {
        let uri = Uri::parse(&self.uri_of(&queues[0].key.0))?;
        let dial = tokio::net::TcpStream::connect(uri.address.clone().unwrap_or_default());
        let greeting = Greeting {
            product: "Lockstep",
            connection_name: "lockstep migrate".into(),
            capabilities: &[],
            terminus: None,
            heartbeat: 0,
        };
        let mut amqp = Amqp::connect(dial, &uri, &Name::from_text(&queues[0].key.0), greeting).await?;
        for queue in queues.iter_mut().filter(|queue| counts && !queue.is_exclusive() && !queue.is_stream()) {
            let ([durable, exclusive, auto_delete, no_wait], arguments) = ([false; 4], Table::default());
            let name = Name::from_text(&queue.key.1);
            let question = Method::QueueDeclare {
                queue: name,
                passive: true,
                durable,
                exclusive,
                auto_delete,
                no_wait,
                arguments,
            };
            match amqp.call(&question).await {
                Ok(Method::QueueDeclareOk { messages, consumers, .. }) => {
                    (queue.ready, queue.consumers) = (messages.into(), consumers.into());
                }
                Ok(other) => return Err(format!("the broker sent {} out of turn", other.name()).into()),
                Err(refusal @ Failure::ChannelClosed { .. }) => {
                    queue.error = Some(refusal.to_string());
                    amqp.call(&Method::ChannelOpen).await?;
                }
                Err(failure) => return Err(failure),
            }
        }
        amqp.close().await
    }
}

/// Returns the URI of the AMQP listener of the node that answered. A password that went over TLS stays on TLS.
fn listener(host: &str, is_secure: bool, overview: &Value) -> Result<String, Error> {
    let port = |protocol: &str| {
        let listeners = rows(&overview["listeners"]).filter(|it| it["protocol"] == protocol);
        listeners.max_by_key(|it| text(&it["node"]) == text(&overview["node"])).map(|it| number(&it["port"]))
    };
    match (port("amqp").filter(|_| !is_secure), port(AMQPS)) {
        (Some(port), _) => Ok(format!("amqp://{host}:{port}")),
        (None, Some(port)) => Ok(format!("amqps://{host}:{port}")),
        (None, None) => {
            let kind = if is_secure { "AMQP listener with TLS" } else { "AMQP listener" };
            Err(format!("--from shows no {kind}; log in as an administrator, or give --from-amqp").into())
        }
    }
}
