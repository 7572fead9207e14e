//! A load test of this node, on a queue of its own. Its clients connect within the process, with the caller's rights.

use super::call::Call;
use super::jobs::Job;
use super::{Problem, Reply};
use crate::client::Uri;
use crate::input::{Integer, Object};
use crate::perf::{self, PerfOptions, STAMP_BYTES};
use lockstep_protocol::message::Table;
use std::ops::RangeInclusive;
use std::time::Duration;

// The load takes the node's own cores and memory, so its limits are lower than the command's.
const CLIENTS: RangeInclusive<u16> = 1..=16;
const SIZES: RangeInclusive<u32> = STAMP_BYTES as u32..=1 << 20;
const SECONDS: RangeInclusive<u32> = 1..=60;
const BACKLOG_BYTES_MAX: i64 = 256 << 20;
/// How long the consumers have to catch up, once the producers have stopped.
const DRAIN_TIME: Duration = Duration::from_secs(5);
/// The queue deletes itself if this node fails before it has done so.
const EXPIRY_MILLIS: i64 = 60_000;

pub(super) async fn run(call: Call, body: Object) -> Reply {
    let (host, kind) = (call.host().await?, body.get::<String>("type")?.unwrap_or("quorum".into()));
    if !["classic", "quorum", "stream"].contains(&&*kind) {
        return Err(Problem::invalid("'type' has to be classic, quorum or stream"));
    }
    let seconds = number(&body, "time", SECONDS)?.unwrap_or(10);
    let limited = Table::default().with_integer("x-max-length-bytes", BACKLOG_BYTES_MAX);
    let options = PerfOptions {
        arguments: if kind == "stream" { limited } else { limited.with_integer("x-expires", EXPIRY_MILLIS) },
        uri: vec![Uri::text_with_virtual_host("amqp://", &host.name)],
        producers: number(&body, "producers", CLIENTS)?.unwrap_or(1),
        consumers: number(&body, "consumers", CLIENTS)?.unwrap_or(1),
        quorum_queue: kind == "quorum",
        stream_queue: kind == "stream",
        flag: Some("persistent".into()),
        size: number(&body, "size", SIZES)?.unwrap_or(1024),
        confirm: number(&body, "confirm", 1..=100_000)?.or(Some(1000)),
        qos: number(&body, "qos", 1..=u16::MAX)?.unwrap_or(1000),
        rate: number::<u32>(&body, "rate", 1..=10_000_000)?.map(f64::from),
        time: Some(seconds),
        ..PerfOptions::default()
    };
    let ((job, answer), operator, caller) = (Job::begin(&call.api)?, call.api.operator.clone(), call.caller);
    tokio::spawn(async move {
        let connect = || operator.connect_as(&caller.authenticated);
        let end = tokio::time::sleep(Duration::from_secs(seconds.into()) + DRAIN_TIME);
        let result = perf::run(options, Some(&connect), end, &mut |update| job.tell(update)).await;
        job.end(result);
    });
    answer.await
}

fn number<T>(body: &Object, key: &str, range: RangeInclusive<T>) -> Reply<Option<T>>
where
    T: TryFrom<i64> + PartialOrd + std::fmt::Display,
{
    let Some(Integer(given)) = body.get(key)? else { return Ok(None) };
    let wrong = || Problem::invalid(format!("'{key}' has to be from {} to {}", range.start(), range.end()));
    T::try_from(given).ok().filter(|it| range.contains(it)).map(Some).ok_or_else(wrong)
}
