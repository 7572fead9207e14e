//! `lockstep perf`: a load tool that must work with any AMQP 0-9-1 broker. Its flags are those of RabbitMQ's PerfTest.

mod tally;
mod traffic;

use super::CliError;
use crate::client::{Client, Greeting, Uri};
use clap::value_parser;
use lockstep_protocol::limits::MESSAGE_BYTES_MAX;
use lockstep_protocol::message::Table;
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
    /// The broker. Clients take several in turn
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

pub(super) fn run(options: PerfOptions) -> Result<(), CliError> {
    let uris = options.uri.iter().map(|uri| Uri::parse(uri)).collect::<Result<Vec<_>, _>>()?;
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
        let arguments = match options.quorum_queue {
            true => Table::default().with_string("x-queue-type", "quorum"),
            false => Table::default(),
        };
        let ([exclusive, auto_delete, no_wait], durable, passive) = ([false; 3], true, options.predeclared);
        let deletion = Method::QueueDelete { queue: queue.clone(), if_unused: false, if_empty: false, no_wait };
        let declare = Method::QueueDeclare { queue, passive, durable, exclusive, auto_delete, no_wait, arguments };
        let mut owner = connect(&uris[0]).await?;
        let signals = [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?];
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
    let greeting =
        Greeting { product: "lockstep perf", connection_name: "perf".into(), capability: None, heartbeat: 0 };
    Ok(Client::connect(dial, uri, uri.virtual_host.as_deref().unwrap_or(b"/"), greeting).await?)
}

async fn measure(
    options: PerfOptions,
    uris: &[Uri],
    queue: String,
    tag: u32,
    signals: [Signal; 2],
) -> Result<(), CliError> {
    let (mut producers, mut consumers) = (Vec::new(), Vec::new());
    for (number, uri) in (0..options.producers + options.consumers).zip(uris.iter().cycle()) {
        let mut client = connect(uri).await?;
        if number < options.producers {
            if options.confirm.is_some() {
                client.call(&Method::ConfirmSelect { no_wait: false }).await?;
            }
            producers.push(client);
        } else {
            client.call(&Method::BasicQos { prefetch_size: 0, prefetch_count: options.qos, global: false }).await?;
            let (queue, no_ack, [no_local, exclusive, no_wait]) = (queue.as_str().into(), options.autoack, [false; 3]);
            let (consumer_tag, arguments) = Default::default();
            let consume = Method::BasicConsume { queue, consumer_tag, no_local, no_ack, exclusive, no_wait, arguments };
            client.call(&consume).await?;
            consumers.push(client);
        }
    }
    let (tally, stops_producers, stops_consumers) = Default::default();
    let (tag, start) = (tag.to_be_bytes(), Instant::now());
    let run = Arc::new(Run { options, queue, tag, start, tally, stops_producers, stops_consumers });
    let mut producers = producers.into_iter().map(|client| traffic::produce(client, run.clone())).collect();
    let mut consumers = consumers.into_iter().map(|client| traffic::consume(client, run.clone())).collect();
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
        let has_caught_up = consumers.is_empty() || received + total.nacked + recent.nacked >= total.sent + recent.sent;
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

fn rate(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rate| (0.001..=1e9).contains(rate)).ok_or("expected a number from 0.001 to 1000000000")
}
