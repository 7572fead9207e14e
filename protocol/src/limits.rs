//! The bounds that the formats and the machine rely on.

/// The default limit on a message's body, as in RabbitMQ 4.
pub const MESSAGE_BYTES_DEFAULT: usize = 16 << 20;

/// The highest limit on a body that can be configured.
pub const MESSAGE_BYTES_MAX: usize = 128 << 20;

/// A transaction commits as one log entry, so it has to fit in one.
pub const TRANSACTION_BYTES_MAX: usize = 160 << 20;

/// The limit on a message with all that is stored beside it, or on a transaction with its settlements.
pub const RECORD_BYTES_MAX: usize = 176 << 20;
/// The limit on an entry. A record that is larger than a usual entry has one to itself.
pub const ENTRY_BYTES_MAX: usize = 192 << 20;
const _: () = assert!(MESSAGE_BYTES_MAX < TRANSACTION_BYTES_MAX && TRANSACTION_BYTES_MAX < RECORD_BYTES_MAX);
const _: () = assert!(RECORD_BYTES_MAX + (1 << 20) < ENTRY_BYTES_MAX);

/// The work that one entry's records may take beyond what their bytes allow. A unit takes about 50 ns.
pub const ALLOWANCE_DEFAULT: u32 = 16_000;
/// The limit on routing one message: one step for each binding followed, and eight for each search.
pub const ROUTING_STEPS_MAX: u64 = 4_000_000;
/// A transaction is one step, so this bounds the copies that its messages have in queues beyond one each.
pub const TRANSACTION_COPIES_MAX: u64 = 1_000_000;
/// The dead letters that may wait to be rewritten. Further ones stay in their queues until there is room.
pub const PARKED_MAX: u64 = 64 << 10;
/// A dead letter cannot wait for room, since only it makes any. Past this many, one that a full queue refuses is dropped.
pub const PARKED_REFUSALS_MAX: u64 = 4 * PARKED_MAX;
/// The bindings of an exchange that is asked for its partitions.
pub const PARTITION_BINDINGS_MAX: usize = 20_000;

/// The limit on what precedes an AMQP 1.0 body. It has to fit in a 0-9-1 frame, with a dead letter's history.
pub const SECTION_BYTES_MAX: usize = 90 << 10;

/// Tables, lists and arrays are checked by recursion, which this keeps off the end of the stack.
pub const TABLE_DEPTH_MAX: usize = 100;

/// How far the machine may run ahead of a consumer's socket.
pub const CONSUMER_CREDIT_BYTES: u32 = 8 << 20;

/// Added to each delivery's cost, so that credit also bounds the number of tiny messages.
pub const DELIVERY_OVERHEAD_BYTES: u32 = 256;

/// The longest TTL or delay: ten years, as in RabbitMQ.
pub const TTL_MILLIS_MAX: u64 = 315_360_000_000;

/// Each virtual host is a Raft group, with files, heartbeats and a cache of its own.
pub const VIRTUAL_HOSTS_MAX: usize = 1000;

/// Every member votes in the metadata group, and has two peer connections to each of the others.
pub const MEMBERS_MAX: usize = 15;

pub const REPLICAS_DEFAULT: u8 = 3;

/// The highest limit that a queue can set on the message ids that it remembers.
pub const REMEMBERED_IDS_MAX: u64 = 100_000_000;

/// The limit on a stream's stored offsets, and on its named producers. Each is remembered for as long as the stream.
pub const STREAM_NAMES_MAX: usize = 100_000;

/// The limit on the readers of one stream that share a name and take turns.
pub const READER_GROUP_MEMBERS_MAX: usize = 10_000;

/// The limits on a virtual host's MQTT sessions and retained messages, and on one session's subscriptions.
pub const MQTT_SESSIONS_MAX: usize = 10_000_000;
pub const RETAINED_MAX: usize = 10_000_000;
pub const MQTT_SUBSCRIPTIONS_MAX: usize = 10_000;

/// The limits on a selector's text, and on how deep its parentheses and operators are nested.
pub const SELECTOR_BYTES_MAX: usize = 16 << 10;
pub const SELECTOR_DEPTH_MAX: usize = 100;
/// The limit on judging one message by one selector, in units of about 10 ns. Only `LIKE` on long strings comes to it.
pub const SELECTOR_WORK_MAX: u64 = 64 << 10;
pub const LIKE_STEPS_MAX: u64 = 512 << 10;
/// The limit on one queue's consumers with selectors, each of which judges every message.
pub const SELECTIVE_CONSUMERS_MAX: usize = 4096;
/// The limit on the bindings between one source and one destination that a client can have listed.
pub const LISTED_BINDINGS_MAX: usize = 1024;
/// The limit on all their arguments.
pub const LISTED_BINDING_BYTES_MAX: usize = 256 << 10;
