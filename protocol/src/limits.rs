//! The bounds that the formats and the machine rely on.

/// The default limit on a message's body, as in RabbitMQ 4.
pub const MESSAGE_BYTES_DEFAULT: usize = 16 << 20;

/// The highest limit on a body that can be configured.
pub const MESSAGE_BYTES_MAX: usize = 128 << 20;

/// A transaction commits as one log entry, so it has to fit in one.
pub const TRANSACTION_BYTES_MAX: usize = 160 << 20;

pub const ENTRY_BYTES_MAX: usize = 192 << 20;

const _: () = assert!(MESSAGE_BYTES_MAX < TRANSACTION_BYTES_MAX && TRANSACTION_BYTES_MAX < ENTRY_BYTES_MAX);

/// For all of an AMQP 1.0 message that comes before its body. It has to fit in a 0-9-1 frame, with a dead letter's history.
pub const SECTION_BYTES_MAX: usize = 90 << 10;

/// Tables, lists and arrays are checked by recursion, which this keeps off the end of the stack.
pub const TABLE_DEPTH_MAX: usize = 100;

/// How far the machine may run ahead of a consumer's socket.
pub const CONSUMER_CREDIT_BYTES: u32 = 8 << 20;

/// Added to each delivery's cost, so that credit also bounds the number of tiny messages.
pub const DELIVERY_OVERHEAD_BYTES: u32 = 256;

/// Ten years, as in RabbitMQ.
pub const TTL_MILLIS_MAX: u64 = 315_360_000_000;

/// Each is a Raft group, with files, heartbeats and a cache of its own.
pub const VIRTUAL_HOSTS_MAX: usize = 1000;

/// Every member votes in the registry, and has two links to each of the others.
pub const MEMBERS_MAX: usize = 15;

pub const REPLICAS_DEFAULT: u8 = 3;

/// The highest limit that a queue can set on the message ids that it remembers.
pub const REMEMBERED_IDS_MAX: u64 = 100_000_000;
