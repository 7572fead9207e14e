//! Load tests of any broker that speaks AMQP 0-9-1 or the stream protocol.

mod options;
mod stream_protocol;
mod tally;
mod traffic;

pub(crate) use options::{PerfOptions, STAMP_BYTES};

use crate::client::{Client, Error, Greeting, Uri};
use crate::progress::{Listener, Update};
use lockstep_protocol::message::Table;
use lockstep_protocol::reading::Start;
use lockstep_protocol::wire::amqp091::Method;
use options::STREAM_SCHEME;
use std::hash::{BuildHasher, RandomState};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use tally::{Tally, Times};
use tokio::io::DuplexStream;
use tokio::task::JoinSet;
use tokio::time::{Instant, interval};
use traffic::Run;

const LOOK_INTERVAL: Duration = Duration::from_millis(10);
const LINE_INTERVAL: Duration = Duration::from_secs(1);

/// After the producers are told to stop, the run ends once nothing has come for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);

/// Connects to the node in which the test runs, if it runs in one.
type Local<'a> = Option<&'a (dyn Fn() -> DuplexStream + Sync)>;

pub(crate) async fn run(
    mut options: PerfOptions,
    local: Local<'_>,
    interruption: impl Future<Output = ()>,
    listener: Listener<'_>,
) -> Result<(), Error> {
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
    let tag = RandomState::new().hash_one(0) as u32;
    let name = options.queue.clone().unwrap_or_else(|| format!("lockstep-perf-{tag:08x}"));
    let (queue, is_kept) = (lockstep_protocol::Name::from(name.as_str()), options.queue.is_some());
    if options.uses_stream_protocol() {
        if !options.predeclared {
            stream_protocol::create(&uris[0], &name).await?;
        }
        let result = measure(options, (&uris, local), (name.clone(), tag), interruption, listener).await;
        return result.and(if is_kept { Ok(()) } else { stream_protocol::delete(&uris[0], &name).await });
    }
    let kind = options.quorum_queue.then_some("quorum").or(options.stream_queue.then_some("stream"));
    let arguments = kind.iter().fold(options.arguments.clone(), |all, kind| all.with_string("x-queue-type", kind));
    let ([exclusive, auto_delete, no_wait], durable, passive) = ([false; 3], true, options.predeclared);
    let deletion = Method::QueueDelete { queue: queue.clone(), if_unused: false, if_empty: false, no_wait };
    let declare = Method::QueueDeclare { queue, passive, durable, exclusive, auto_delete, no_wait, arguments };
    let mut owner = connect(&uris[0], local).await?;
    owner.call(&declare).await?;
    let result = owner.beside(measure(options, (&uris, local), (name, tag), interruption, listener)).await;
    let deleted = if is_kept { Ok(()) } else { owner.call(&deletion).await.map(drop) };
    result.and(deleted.map_err(Error::from))?;
    Ok(owner.close().await?)
}

async fn connect(uri: &Uri, local: Local<'_>) -> Result<Client, Error> {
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
    let virtual_host = uri.virtual_host.as_deref().unwrap_or(b"/");
    Ok(match local {
        Some(open) => Client::connect(async { Ok(open()) }, uri, virtual_host, greeting).await?,
        None => Client::connect(dial, uri, virtual_host, greeting).await?,
    })
}

/// A producer or a consumer that is ready to start.
type Worker = Box<dyn FnOnce(Arc<Run>, &mut Tasks) + Send>;

fn worker<C: Send + 'static, F>(client: C, work: fn(C, Arc<Run>) -> F) -> Worker
where
    F: Future<Output = Result<(), Error>> + Send + 'static,
{
    Box::new(move |run, tasks| _ = tasks.spawn(work(client, run)))
}

async fn producer(options: &PerfOptions, uri: &Uri, local: Local<'_>, queue: &str) -> Result<Worker, Error> {
    if options.uses_stream_protocol() {
        return Ok(worker(stream_protocol::producer(uri, queue).await?, stream_protocol::produce));
    }
    let mut client = connect(uri, local).await?;
    if options.confirm.is_some() {
        client.call(&Method::ConfirmSelect { no_wait: false }).await?;
    }
    Ok(worker(client, traffic::produce))
}

async fn consumer(options: &PerfOptions, uri: &Uri, local: Local<'_>, queue: &str) -> Result<Worker, Error> {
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
    let mut client = connect(uri, local).await?;
    client.call(&Method::BasicQos { prefetch_size: 0, prefetch_count: options.qos, global: false }).await?;
    let (queue, consumer_tag, no_ack) = (queue.into(), Default::default(), options.autoack);
    let [no_local, exclusive, no_wait] = [false; 3];
    client.call(&Method::BasicConsume { queue, consumer_tag, no_local, no_ack, exclusive, no_wait, arguments }).await?;
    Ok(worker(client, traffic::consume))
}

async fn measure(
    options: PerfOptions,
    (uris, local): (&[Uri], Local<'_>),
    (queue, tag): (String, u32),
    interruption: impl Future<Output = ()>,
    listener: Listener<'_>,
) -> Result<(), Error> {
    let mut ready = [Vec::new(), Vec::new()];
    for (number, uri) in (0..options.producers + options.consumers).zip(uris.iter().cycle()) {
        match number < options.producers {
            true => ready[0].push(producer(&options, uri, local, &queue).await?),
            false => ready[1].push(consumer(&options, uri, local, &queue).await?),
        }
    }
    let (tally, blocked_by, stops_producers, stops_consumers) = Default::default();
    let (tag, start) = (tag.to_be_bytes(), Instant::now());
    let run = Arc::new(Run { options, queue, tag, start, tally, blocked_by, stops_producers, stops_consumers });
    let [mut producers, mut consumers] = ready.map(|workers| {
        let mut tasks = Tasks::new();
        for start in workers {
            start(run.clone(), &mut tasks);
        }
        tasks
    });
    let (total, times, outcome) = watch(&run, &mut producers, &mut consumers, interruption, listener).await?;
    producers.shutdown().await;
    listener(Update::Line(format!("in all: {}; {}", total.line(times), total.extent(times))))?;
    listener(Update::Summary(total.json(times)))?;
    outcome?;
    run.stops_consumers.send_replace(true);
    consumers.join_all().await.into_iter().collect()
}

type Tasks = JoinSet<Result<(), Error>>;

/// Reports a line each second, until the producers have finished and the consumers have caught up with them.
///
/// Returns the totals even if the run was cut short, with the error that ended it.
async fn watch(
    run: &Run,
    producers: &mut Tasks,
    consumers: &mut Tasks,
    interruption: impl Future<Output = ()>,
    listener: Listener<'_>,
) -> Result<(Tally, Times, Result<(), Error>), Error> {
    let (options, mut looks, mut interruption) = (&run.options, interval(LOOK_INTERVAL), pin!(interruption));
    let (mut total, mut times, mut last_line) = (Tally::default(), Times::default(), Duration::ZERO);
    let (mut last_counts, mut last_progress) = ((0, 0), Duration::ZERO);
    loop {
        let was_producing = !producers.is_empty();
        let is_interrupted = tokio::select! {
            () = &mut interruption => Ok(true),
            _ = looks.tick() => Ok(false),
            Some(ended) = producers.join_next() => ended?.map(|()| false),
            Some(ended) = consumers.join_next() => ended?.map(|()| false),
        };
        if let Some(reason) = run.blocked_by.lock().take() {
            listener(Update::Warning(format!("the broker has blocked a publisher: {reason}")))?;
        }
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
            let line = taken.line(Times { producing: time, consuming: time });
            listener(Update::Line(format!("{:4} s: {line}", now.as_secs())))?;
        }
    }
}
