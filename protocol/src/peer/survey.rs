//! What nodes ask each other outside any log, so that each can answer for the cluster.

use super::{Alarms, CheckpointInfo, Traffic};
use crate::kinds::kinds;
use crate::log::Configuration;
use crate::message::Table;
use crate::{ChannelId, ConsumerId, GroupId, Incarnation, Name, Position, QueueId};
use rkyv::{Archive, Deserialize, Serialize};
use std::net::SocketAddr;

kinds! {
    #[derive(Clone, Debug, PartialEq)]
    pub enum Question {
        /// Gets a [`NodeReport`].
        Node = 1,
        /// Gets the [`ConnectionReport`]s.
        Connections { with_channels: bool } = 2,
        /// Closes the connections with these names, and gets `()`.
        Close { connections: Vec<String>, reason: String } = 3,
        /// Gets `()`, once the metadata group's log has been applied up to this index.
        Reach(u64) = 4,
        /// Gets what the plugin of this name reports, as strings.
        Reports(String) = 5,
        /// Begins or ends a drain, and gets `()`.
        Drain(bool) = 6,
        /// Gets a [`Fetched`](super::Fetched), followed by its blobs.
        Fetch { group: GroupId, request: super::Fetch } = 7,
        /// Gets what the node's clients have published to each exchange, as its Raft group, its name and the counts.
        Exchanges = 8,
    }
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct NodeReport {
    pub version: String,
    pub process_id: u32,
    pub uptime_millis: u64,
    pub resources: Resources,
    pub alarms: Alarms,
    /// When the node's certificate expires, in seconds since 1970.
    pub certificate_expiry: Option<u64>,
    /// What is wrong with the certificate, or with the files that would replace it.
    pub certificate_alarm: Option<String>,
    pub is_drained: bool,
    /// The number of clients that the node relays to other nodes.
    pub relayed: u64,
    pub connections: u64,
    pub connections_max: u64,
    pub channels: u64,
    /// Each protocol, with where it listens.
    pub listeners: Vec<(String, SocketAddr)>,
    pub replicas: Vec<(GroupId, Status)>,
    /// Each Raft group whose replica fails at one entry whenever it restarts, with that entry's index.
    pub failing_entries: Vec<(GroupId, u64)>,
    /// The Raft groups whose files the node keeps while their virtual hosts are being recovered.
    pub superseded: Vec<GroupId>,
    /// Each plugin that is down or has reported trouble, with the cause.
    pub plugin_troubles: Vec<(String, String)>,
    /// Each stream that has readers on the node, with their number and the offset of the one that is furthest behind.
    pub readers: Vec<((GroupId, QueueId), (u64, u64))>,
    pub traffic: Traffic,
    pub process: Process,
}

/// What is measured of a node's process only every few seconds.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq)]
pub struct Process {
    pub files_open: u64,
    pub files_max: u64,
    pub processors: u64,
    /// The memory that the API's samples of the past take.
    pub history_bytes: u64,
}

/// A node's memory and disk space, in bytes.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq)]
pub struct Resources {
    pub memory_used: u64,
    pub memory_max: u64,
    pub disk_free: u64,
    pub disk_free_min: u64,
}

/// How a replica is doing. The counts begin anew with each incarnation.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct Status {
    pub incarnation: Incarnation,
    /// Whether the replica has caught up since it started, and takes clients.
    pub is_serving: bool,
    pub leader: Option<String>,
    pub term: u64,
    /// The term of its last entry.
    pub last_term: u64,
    /// How far its log reaches, how much of that is synced, how much it knows to be committed, and has applied.
    pub last_index: u64,
    pub last_written: u64,
    pub committed: u64,
    pub applied: u64,
    pub machine_version: u32,
    /// The size of the entries that it has applied, and of its files.
    pub applied_bytes: u64,
    pub stored_bytes: u64,
    /// The last checkpoint on which this replica agreed with the others.
    pub agreed: Option<CheckpointInfo>,
    /// How many of the digests that were reported differed from the agreed one.
    pub mismatches: u64,
    /// This replica's own digest differed, and it is fetching the agreed state.
    pub is_diverged: bool,
    /// The replica has lost part of its log, and cannot be counted on in an election until it has caught up.
    pub has_lost_log: bool,
    /// The latest Raft configuration in the replica's log.
    pub configuration: Configuration,
    /// The bytes fetched so far of a snapshot, and its size.
    pub fetched: Option<(u64, u64)>,
}

impl Status {
    /// Ranks logs. A leader that was cut off may have the longest, and yet lack what its successor has confirmed.
    pub fn log_end(&self) -> Option<Position> {
        (self.last_index > 0).then_some(Position { term: self.last_term, index: self.last_index })
    }
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct ConnectionReport {
    pub facts: ConnectionFacts,
    pub is_blocked: bool,
    pub bytes_received: u64,
    pub bytes_sent: u64,
    pub channel_count: u64,
    pub channels: Vec<ChannelReport>,
    /// The AMQP 1.0 sessions, which are reported when the channels are.
    pub sessions: Vec<SessionReport>,
    /// The publishers of the stream protocol.
    pub publishers: Vec<PublisherReport>,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct PublisherReport {
    pub id: u8,
    pub stream: Name,
    pub name: Name,
    pub published: u64,
}

/// What is settled when a connection opens.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct ConnectionFacts {
    pub protocol: Protocol,
    pub user: Name,
    pub virtual_host: Name,
    pub remote: SocketAddr,
    pub local: SocketAddr,
    pub mechanism: Name,
    pub tls: Option<TlsFacts>,
    pub is_websocket: bool,
    /// The origin of the web page that has opened the WebSocket, if one has.
    pub origin: Option<Name>,
    pub client_properties: Table,
    pub channel_max: u16,
    pub frame_max: u32,
    pub heartbeat_seconds: u16,
    pub opened_wall_millis: u64,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub enum Protocol {
    Amqp091,
    Amqp10 {
        container_id: Name,
        /// How long the client lets the broker be silent. Zero is for ever.
        idle_millis: u32,
    },
    Stream {
        /// The correlation id of the client's open, once that has come.
        open_id: Option<u32>,
        /// Where the client is told to connect for any stream.
        host: String,
        port: u16,
    },
    Mqtt(Box<MqttConnect>),
    Stomp {
        /// The minor version, from 0 to 2.
        minor: u8,
        session: Name,
        /// How often the broker sends something, and how often the client does. Zero is never.
        heart_beat_millis: [u32; 2],
    },
}

/// What an MQTT client has asked for in its CONNECT.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct MqttConnect {
    /// 3 for MQTT 3.1, 4 for 3.1.1, and 5.
    pub version: u8,
    /// The client id, which is empty until the broker has assigned one.
    pub client: Name,
    pub is_clean: bool,
    /// For how many seconds the session outlasts the connection.
    pub expiry: u32,
    pub receive_max: u16,
    pub topic_alias_max: u16,
    /// The will's publish record and its delay in seconds, until the session has them.
    pub will: Option<(Vec<u8>, u32)>,
    /// Whether the CONNACK has been written.
    pub is_acknowledged: bool,
}

impl MqttConnect {
    pub fn version_name(&self) -> &'static str {
        match self.version {
            3 => "3.1",
            4 => "3.1.1",
            _ => "5.0",
        }
    }
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct SessionReport {
    pub channel: u16,
    pub remote_incoming_window: u32,
    pub unsettled: u64,
    pub links: Vec<LinkReport>,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct LinkReport {
    pub handle: u32,
    pub name: Name,
    /// Whether the client sends on the link.
    pub is_incoming: bool,
    pub address: Option<Name>,
    pub delivery_count: u32,
    pub credit: u32,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct TlsFacts {
    pub protocol: String,
    pub cipher: String,
    /// The subject of the other end's certificate, which has been verified.
    pub subject: Option<String>,
    /// The user that the certificate names.
    pub user: Option<String>,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct ChannelReport {
    pub id: ChannelId,
    pub number: u16,
    pub confirms: bool,
    pub is_transactional: bool,
    pub prefetch: u16,
    pub shared_prefetch: u16,
    pub unacked: u64,
    /// When the oldest unacked message was delivered, in milliseconds since 1970.
    pub unacked_since: Option<u64>,
    pub consumers: Vec<ConsumerReport>,
    pub traffic: Traffic,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct ConsumerReport {
    pub id: ConsumerId,
    pub tag: Name,
    pub queue: Name,
    pub no_ack: bool,
    pub exclusive: bool,
    pub prefetch: u16,
    pub priority: i64,
    pub selector: Option<String>,
    pub reader: Option<ReaderReport>,
    pub unacked: u64,
    pub unacked_since: Option<u64>,
}

/// A consumer of a stream.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct ReaderReport {
    pub name: Name,
    /// The offset of the next message that it looks at.
    pub offset: u64,
    /// Whether it is the active one, if it is in a reader group.
    pub is_active: Option<bool>,
}

impl ConnectionFacts {
    /// What is known of a connection before its handshake.
    pub fn of(remote: SocketAddr, local: SocketAddr, tls: Option<TlsFacts>) -> Self {
        let (user, virtual_host, mechanism, client_properties) = Default::default();
        let (channel_max, frame_max, heartbeat_seconds, opened_wall_millis) = Default::default();
        Self {
            protocol: Protocol::Amqp091,
            user,
            virtual_host,
            remote,
            local,
            mechanism,
            tls,
            is_websocket: false,
            origin: None,
            client_properties,
            channel_max,
            frame_max,
            heartbeat_seconds,
            opened_wall_millis,
        }
    }

    pub fn mqtt(&self) -> Option<&MqttConnect> {
        if let Protocol::Mqtt(connect) = &self.protocol { Some(connect) } else { None }
    }

    /// The user that the client's certificate names.
    pub fn certified(&self) -> Option<&str> {
        self.tls.as_ref()?.user.as_deref()
    }
    /// Names the client in the log: by its address and, once it has opened one, its user and virtual host.
    pub fn client(&self) -> String {
        match self.opened_wall_millis {
            _ if self.is_in_process() => self.name(),
            0 => self.remote.to_string(),
            _ => format!("{} (user '{}', vhost '{}')", self.remote, self.user, self.virtual_host),
        }
    }

    /// Whether a plugin has opened the connection inside the node. Its `remote` is then only a random number.
    pub fn is_in_process(&self) -> bool {
        self.local.port() == 0 && self.local.ip().is_unspecified()
    }

    /// The connection's name, as RabbitMQ forms it.
    pub fn name(&self) -> String {
        if !self.is_in_process() {
            return format!("{} -> {}", self.remote, self.local);
        }
        let given = self.client_properties.get("connection_name").and_then(|name| name.as_string());
        let given = Name::from(given.unwrap_or(b"plugin")).to_string();
        // A name has to fit into a request's path.
        format!(
            "{} [{:08x}]",
            &given[..given.floor_char_boundary(200)],
            crc32fast::hash(self.remote.to_string().as_bytes())
        )
    }
}
