//! `lockstep perf`: a load tool for any broker that speaks AMQP 0-9-1 or the stream protocol, with PerfTest's flags.

mod stream_protocol;
mod tally;
mod traffic;

use super::CliError;
use crate::client::{Client, Greeting, Uri};
use clap::value_parser;
use lockstep_protocol::limits::MESSAGE_BYTES_MAX;
use lockstep_protocol::message::Table;
use lockstep_protocol::reading::Start;
use lockstep_protocol::wire::amqp091::Method;
use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;
use tally::{Tally, Times};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::JoinSet;
use tokio::time::{Instant, interval};
use traffic::{Run, STAMP_BYTES};

const CLIENTS_MAX: i64 = 10_000;
const LOOK_INTERVAL: Duration = Duration::from_millis(10);
const LINE_INTERVAL: Duration = Duration::from_secs(1);

/// After the producers are told to stop, the run ends once nothing has come for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, clap::Args)]
#[command(disable_help_flag = true)]
pub(super) struct PerfOptions {
    /// The broker, as amqp://, amqps:// or rabbitmq-stream://. Clients take several in turn
    #[arg(short = 'h', long, visible_alias = "uris", env = "LOCKSTEP_AMQP_URI", hide_env_values = true)]
    #[arg(value_name = "URI,...", value_delimiter = ',', default_value = "amqp://127.0.0.1:5672")]
    uri: Vec<String>,
    /// How many connections publish
    #[arg(short = 'x', long, value_name = "N", default_value = "1", value_parser = value_parser!(u16).range(..=CLIENTS_MAX))]
    producers: u16,
    /// How many connections consume
    #[arg(short = 'y', long, value_name = "N", default_value = "1", value_parser = value_parser!(u16).range(..=CLIENTS_MAX))]
    consumers: u16,
    /// The queue, which is kept [default: a new one, which is deleted afterwards]
    #[arg(short = 'u', long, value_name = "NAME", value_parser = queue_name)]
    queue: Option<String>,
    /// Use the queue as it is, without declaring it
    #[arg(short, long, requires = "queue")]
    predeclared: bool,
    /// Declare a quorum queue, and publish persistent messages
    #[arg(long)]
    quorum_queue: bool,
    /// Declare a stream. The stream protocol always does
    #[arg(long, conflicts_with_all = ["quorum_queue", "autoack"])]
    stream_queue: bool,
    /// Where the consumers of a stream start [default: next]
    #[arg(long, value_name = "first|last|next|OFFSET", value_parser = start)]
    stream_consumer_offset: Option<Start>,
    /// The most messages in one frame of the stream protocol
    #[arg(long, value_name = "N", default_value = "100", value_parser = value_parser!(u16).range(1..))]
    batch_size: u16,
    /// Publish persistent messages
    #[arg(short, long, value_parser = ["persistent"])]
    flag: Option<String>,
    /// The size of each body, at least 12
    #[arg(short, long, value_name = "BYTES", default_value = "12")]
    #[arg(value_parser = value_parser!(u32).range(STAMP_BYTES as i64..=MESSAGE_BYTES_MAX as i64))]
    size: u32,
    /// Ask for confirms, with at most this many publishes unconfirmed
    #[arg(short, long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    confirm: Option<u32>,
    /// Each consumer's prefetch; 0 is no limit
    #[arg(short, long, value_name = "N", default_value = "0")]
    qos: u16,
    /// Consume without acks
    #[arg(short, long)]
    autoack: bool,
    /// How many messages each producer publishes in a second [default: as many as it can]
    #[arg(short, long, value_name = "N", value_parser = rate)]
    rate: Option<f64>,
    /// Stop after this long [default: at Ctrl-C]
    #[arg(short = 'z', long, value_name = "SECONDS", value_parser = value_parser!(u32).range(1..))]
    time: Option<u32>,
    /// Stop once each producer has published this many
    #[arg(short = 'C', long, value_name = "N")]
    pmessages: Option<u64>,
    /// Stop once the consumers have received this many each, on average
    #[arg(short = 'D', long, value_name = "N")]
    cmessages: Option<u64>,
    /// Print only the totals, as JSON
    #[arg(long)]
    json: bool,
    /// Print help
    #[arg(long, action = clap::ArgAction::Help)]
    help: Option<bool>,
}

const STREAM_SCHEME: &str = "rabbitmq-stream://";

impl PerfOptions {
    fn uses_stream_protocol(&self) -> bool {
        self.uri[0].starts_with(STREAM_SCHEME)
    }

    fn reads_a_stream(&self) -> bool {
        self.stream_queue || self.stream_consumer_offset.is_some() || self.uses_stream_protocol()
    }
}

pub(super) fn run(mut options: PerfOptions) -> Result<(), CliError> {
    let parse = |uri: &String| match uri.strip_prefix(STREAM_SCHEME) {
        rest if rest.is_some() != options.uses_stream_protocol() => Err("the URIs differ in their protocol".into()),
        Some(rest) => Uri::parse_with_port(&format!("amqp://{rest}"), Some("5552")),
        None => Uri::parse(uri),
    };
    let uris = options.uri.iter().map(parse).collect::<Result<Vec<_>, _>>()?;
    if options.uses_stream_protocol() {
        options.confirm.get_or_insert(10_000);
    } else if options.reads_a_stream() && options.qos == 0 {
        // RabbitMQ refuses a consumer of a stream that has no prefetch.
        options.qos = 1000;
    }
    if options.producers == 0 && options.pmessages.is_some() {
        return Err("--pmessages counts what is published, and there are no producers".into());
    }
    if options.consumers == 0 && options.cmessages.is_some() {
        return Err("--cmessages counts what is received, and there are no consumers".into());
    }
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    tokio::runtime::Builder::new_multi_thread().enable_all().build()?.block_on(async {
        let tag = RandomState::new().hash_one(0) as u32;
        let name = options.queue.clone().unwrap_or_else(|| format!("lockstep-perf-{tag:08x}"));
        let (queue, is_kept) = (lockstep_protocol::Name::from(name.as_str()), options.queue.is_some());
        let signals = [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?];
        if options.uses_stream_protocol() {
            if !options.predeclared {
                stream_protocol::create(&uris[0], &name).await?;
            }
            let result = measure(options, &uris, name.clone(), tag, signals).await;
            return result.and(if is_kept { Ok(()) } else { stream_protocol::delete(&uris[0], &name).await });
        }
        let kind = options.quorum_queue.then_some("quorum").or(options.stream_queue.then_some("stream"));
        let arguments = kind.map_or(Table::default(), |kind| Table::default().with_string("x-queue-type", kind));
        let ([exclusive, auto_delete, no_wait], durable, passive) = ([false; 3], true, options.predeclared);
        let deletion = Method::QueueDelete { queue: queue.clone(), if_unused: false, if_empty: false, no_wait };
        let declare = Method::QueueDeclare { queue, passive, durable, exclusive, auto_delete, no_wait, arguments };
        let mut owner = connect(&uris[0]).await?;
        owner.call(&declare).await?;
        let result = owner.beside(measure(options, &uris, name, tag, signals)).await;
        let deleted = if is_kept { Ok(()) } else { owner.call(&deletion).await.map(drop) };
        result.and(deleted.map_err(CliError::from))?;
        Ok(owner.close().await?)
    })
}

async fn connect(uri: &Uri) -> Result<Client, CliError> {
    let dial = async {
        let socket = tokio::net::TcpStream::connect(uri.address.as_deref().unwrap_or("localhost:5672")).await?;
        socket.set_nodelay(true).map(|()| socket)
    };
    let greeting = Greeting {
        product: "lockstep perf",
        connection_name: "perf".into(),
        capabilities: &[],
        terminus: None,
        heartbeat: 0,
    };
    Ok(Client::connect(dial, uri, uri.virtual_host.as_deref().unwrap_or(b"/"), greeting).await?)
}

/// A producer or a consumer that is ready to start.
type Worker = Box<dyn FnOnce(Arc<Run>, &mut Tasks)>;

fn worker<C: 'static, F>(client: C, work: fn(C, Arc<Run>) -> F) -> Worker
where
    F: Future<Output = Result<(), CliError>> + Send + 'static,
{
    Box::new(move |run, tasks| _ = tasks.spawn(work(client, run)))
}

async fn producer(options: &PerfOptions, uri: &Uri, queue: &str) -> Result<Worker, CliError> {
    if options.uses_stream_protocol() {
        return Ok(worker(stream_protocol::producer(uri, queue).await?, stream_protocol::produce));
    }
    let mut client = connect(uri).await?;
    if options.confirm.is_some() {
        client.call(&Method::ConfirmSelect { no_wait: false }).await?;
    }
    Ok(worker(client, traffic::produce))
}

async fn consumer(options: &PerfOptions, uri: &Uri, queue: &str) -> Result<Worker, CliError> {
    let start = options.stream_consumer_offset.unwrap_or_default();
    if options.uses_stream_protocol() {
        return Ok(worker(stream_protocol::consumer(uri, queue, start).await?, stream_protocol::consume));
    }
    let arguments = match start {
        Start::First => Table::default().with_string("x-stream-offset", "first"),
        Start::Last => Table::default().with_string("x-stream-offset", "last"),
        Start::Offset(offset) => Table::default().with_integer("x-stream-offset", offset as i64),
        _ => Table::default(),
    };
    let mut client = connect(uri).await?;
    client.call(&Method::BasicQos { prefetch_size: 0, prefetch_count: options.qos, global: false }).await?;
    let (queue, consumer_tag, no_ack) = (queue.into(), Default::default(), options.autoack);
    let [no_local, exclusive, no_wait] = [false; 3];
    client.call(&Method::BasicConsume { queue, consumer_tag, no_local, no_ack, exclusive, no_wait, arguments }).await?;
    Ok(worker(client, traffic::consume))
}

async fn measure(
    options: PerfOptions,
    uris: &[Uri],
    queue: String,
    tag: u32,
    signals: [Signal; 2],
) -> Result<(), CliError> {
    let mut ready = [Vec::new(), Vec::new()];
    for (number, uri) in (0..options.producers + options.consumers).zip(uris.iter().cycle()) {
        match number < options.producers {
            true => ready[0].push(producer(&options, uri, &queue).await?),
            false => ready[1].push(consumer(&options, uri, &queue).await?),
        }
    }
    let (tally, stops_producers, stops_consumers) = Default::default();
    let (tag, start) = (tag.to_be_bytes(), Instant::now());
    let run = Arc::new(Run { options, queue, tag, start, tally, stops_producers, stops_consumers });
    let [mut producers, mut consumers] = ready.map(|workers| {
        let mut tasks = Tasks::new();
        for start in workers {
            start(run.clone(), &mut tasks);
        }
        tasks
    });
    let (total, times, outcome) = watch(&run, &mut producers, &mut consumers, signals).await?;
    producers.shutdown().await;
    let summary = match run.options.json {
        true => total.json(times).to_string(),
        false => format!("in all: {}; {}", total.line(times), total.extent(times)),
    };
    writeln!(std::io::stdout(), "{summary}")?;
    outcome?;
    run.stops_consumers.send_replace(true);
    consumers.join_all().await.into_iter().collect()
}

type Tasks = JoinSet<Result<(), CliError>>;

/// Prints a line each second, until the producers have finished and the consumers have caught up with them.
///
/// Returns the totals even if the run was cut short, with the error that ended it.
async fn watch(
    run: &Run,
    producers: &mut Tasks,
    consumers: &mut Tasks,
    [mut interrupt, mut terminate]: [Signal; 2],
) -> Result<(Tally, Times, Result<(), CliError>), CliError> {
    let (options, mut looks) = (&run.options, interval(LOOK_INTERVAL));
    let (mut total, mut times, mut last_line) = (Tally::default(), Times::default(), Duration::ZERO);
    let (mut last_counts, mut last_progress) = ((0, 0), Duration::ZERO);
    loop {
        let was_producing = !producers.is_empty();
        let is_interrupted = tokio::select! {
            _ = interrupt.recv() => Ok(true),
            _ = terminate.recv() => Ok(true),
            _ = looks.tick() => Ok(false),
            Some(ended) = producers.join_next() => ended?.map(|()| false),
            Some(ended) = consumers.join_next() => ended?.map(|()| false),
        };
        let (now, mut recent) = (run.start.elapsed(), run.tally.lock());
        let is_time_up = options.time.is_some_and(|seconds| now.as_secs() >= seconds.into());
        let is_ending = is_time_up || options.producers > 0 && producers.is_empty();
        run.stops_producers.send_if_modified(|stop| std::mem::replace(stop, is_time_up) != is_time_up);

        let counts @ (received, _) = (total.received + recent.received, total.confirmed + recent.confirmed);
        times.producing = if was_producing { now } else { times.producing };
        times.consuming = if received != last_counts.0 { now } else { times.consuming };
        if std::mem::replace(&mut last_counts, counts) != counts || !is_ending {
            last_progress = now;
        }
        // Every consumer of a stream gets every message.
        let copies = if options.reads_a_stream() { options.consumers.into() } else { 1 };
        let taken = (total.sent + recent.sent).saturating_sub(total.nacked + recent.nacked);
        let has_caught_up = consumers.is_empty() || received >= taken * copies;
        let is_stuck = now - last_progress > STALL_TIMEOUT;
        let has_enough =
            options.cmessages.is_some_and(|each| received >= each.saturating_mul(options.consumers.into()));
        let is_done = has_enough || is_ending && producers.is_empty() && has_caught_up;
        if is_done || is_stuck || !matches!(is_interrupted, Ok(false)) {
            total.add(&recent);
            let Tally { sent, confirmed, received, .. } = total;
            let counts = format!("{sent} were sent, {confirmed} confirmed and {received} received");
            let stuck = is_stuck.then(|| format!("{counts}, and nothing more came for {STALL_TIMEOUT:?}").into());
            return Ok((total, times, stuck.map_or(is_interrupted.map(drop), Err)));
        }
        if now - last_line >= LINE_INTERVAL {
            let (taken, time) = (std::mem::take(&mut *recent), now - std::mem::replace(&mut last_line, now));
            drop(recent);
            total.add(&taken);
            if !options.json {
                let line = taken.line(Times { producing: time, consuming: time });
                writeln!(std::io::stdout(), "{:4} s: {line}", now.as_secs())?;
            }
        }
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
