//! The settings of a run, which are PerfTest's flags.

use clap::value_parser;
use lockstep_protocol::limits::MESSAGE_BYTES_MAX;
use lockstep_protocol::message::Table;
use lockstep_protocol::reading::Start;

const CLIENTS_MAX: i64 = 10_000;

/// A body begins with the run's tag and the time at which it was due.
pub(crate) const STAMP_BYTES: usize = 12;

#[derive(Clone, Default, clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct PerfOptions {
    /// The broker, as amqp://, amqps:// or rabbitmq-stream://. Clients take several in turn
    #[arg(short = 'h', long, visible_alias = "uris", env = "LOCKSTEP_AMQP_URI", hide_env_values = true)]
    #[arg(value_name = "URI,...", value_delimiter = ',', default_value = "amqp://127.0.0.1:5672")]
    pub uri: Vec<String>,
    /// How many connections publish
    #[arg(short = 'x', long, value_name = "N", default_value = "1", value_parser = value_parser!(u16).range(..=CLIENTS_MAX))]
    pub producers: u16,
    /// How many connections consume
    #[arg(short = 'y', long, value_name = "N", default_value = "1", value_parser = value_parser!(u16).range(..=CLIENTS_MAX))]
    pub consumers: u16,
    /// The queue, which is kept [default: a new one, which is deleted afterwards]
    #[arg(short = 'u', long, value_name = "NAME", value_parser = queue_name)]
    pub queue: Option<String>,
    /// Use the queue as it is, without declaring it
    #[arg(short, long, requires = "queue")]
    pub predeclared: bool,
    /// Declare a quorum queue, and publish persistent messages
    #[arg(long)]
    pub quorum_queue: bool,
    /// Declare a stream. The stream protocol always does
    #[arg(long, conflicts_with_all = ["quorum_queue", "autoack"])]
    pub stream_queue: bool,
    /// Where the consumers of a stream start [default: next]
    #[arg(long, value_name = "first|last|next|OFFSET", value_parser = start)]
    pub stream_consumer_offset: Option<Start>,
    /// The most messages in one frame of the stream protocol
    #[arg(long, value_name = "N", default_value = "100", value_parser = value_parser!(u16).range(1..))]
    pub batch_size: u16,
    /// Publish persistent messages
    #[arg(short, long, value_parser = ["persistent"])]
    pub flag: Option<String>,
    /// The size of each body, at least 12
    #[arg(short, long, value_name = "BYTES", default_value = "12")]
    #[arg(value_parser = value_parser!(u32).range(STAMP_BYTES as i64..=MESSAGE_BYTES_MAX as i64))]
    pub size: u32,
    /// Ask for confirms, with at most this many publishes unconfirmed
    #[arg(short, long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub confirm: Option<u32>,
    /// Each consumer's prefetch; 0 is no limit
    #[arg(short, long, value_name = "N", default_value = "0")]
    pub qos: u16,
    /// Consume without acks
    #[arg(short, long)]
    pub autoack: bool,
    /// How many messages each producer publishes in a second [default: as many as it can]
    #[arg(short, long, value_name = "N", value_parser = rate)]
    pub rate: Option<f64>,
    /// Stop after this long [default: at Ctrl-C]
    #[arg(short = 'z', long, value_name = "SECONDS", value_parser = value_parser!(u32).range(1..))]
    pub time: Option<u32>,
    /// Stop once each producer has published this many
    #[arg(short = 'C', long, value_name = "N")]
    pub pmessages: Option<u64>,
    /// Stop once the consumers have received this many each, on average
    #[arg(short = 'D', long, value_name = "N")]
    pub cmessages: Option<u64>,
    /// Further arguments of the queue.
    #[arg(skip)]
    pub arguments: Table,
    /// Print only the totals, as JSON
    #[arg(long)]
    pub json: bool,
    /// Print help
    #[arg(long, action = clap::ArgAction::Help)]
    pub help: Option<bool>,
}

pub(super) const STREAM_SCHEME: &str = "rabbitmq-stream://";

impl PerfOptions {
    pub(super) fn uses_stream_protocol(&self) -> bool {
        self.uri[0].starts_with(STREAM_SCHEME)
    }

    pub(super) fn reads_a_stream(&self) -> bool {
        self.stream_queue || self.stream_consumer_offset.is_some() || self.uses_stream_protocol()
    }
}

fn queue_name(text: &str) -> Result<String, &'static str> {
    (1..=255).contains(&text.len()).then(|| text.into()).ok_or("expected 1 to 255 bytes")
}

fn start(text: &str) -> Result<Start, &'static str> {
    let start = text.parse().ok().filter(|start| !matches!(start, Start::Time(_) | Start::Age(_)));
    start.ok_or("expected first, last, next or an offset")
}

fn rate(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rate| (0.001..=1e9).contains(rate)).ok_or("expected a number from 0.001 to 1000000000")
}
