//! Migrating from a running RabbitMQ. It keeps no state: each run finds what is left to do by asking the two brokers.

mod definitions;
mod obstacles;
mod report;
mod shovels;
mod source;

pub(crate) use report::Incomplete;
pub(crate) use source::FLAGS;

use crate::client::Error;
use crate::client::api::{ApiClient, rows};
use crate::progress::Listener;
use report::Report;
use serde_json::Value;
use shovels::Mover;
use source::{Queue, Source};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

/// A queue that has been emptied may get the dead letters of one that has not, so the queues are gone over again.
const PASSES_MAX: usize = 3;
pub(crate) const TIMEOUT_SECONDS: u32 = 30;

type Done = Result<(), Error>;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// RabbitMQ's management API, as http[s]://USER:PASSWORD@HOST:PORT. The user has to be an administrator, and the
    /// password can be in LOCKSTEP_FROM_PASSWORD instead
    #[arg(long, env = "LOCKSTEP_FROM", hide_env_values = true, value_name = "URL")]
    pub from: String,
    /// Where this command and Lockstep's nodes reach RabbitMQ over AMQP, as amqp[s]://HOST:PORT [default: the host and
    /// the login of --from, with the port that RabbitMQ reports]
    #[arg(long, env = "LOCKSTEP_FROM_AMQP", hide_env_values = true, value_name = "URI")]
    pub from_amqp: Option<String>,
    /// The authorities to trust for RabbitMQ. Each node needs the file at the same path [default: the system's]
    #[arg(long, value_name = "FILE")]
    pub from_ca: Option<PathBuf>,
    /// Report what would differ and what would be moved, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Do only one of the two steps
    #[arg(long, value_name = "STEP")]
    pub only: Option<Step>,
    /// Give up on a queue that has moved nothing for so long, or that publishers have kept filling for so long
    #[arg(long, value_name = "SECONDS", default_value_t = TIMEOUT_SECONDS, value_parser = clap::value_parser!(u32).range(1..))]
    pub timeout: u32,
    #[arg(skip)]
    pub from_password: Option<String>,
    #[arg(skip)]
    pub vhost: Option<String>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Step {
    Definitions,
    Messages,
}

/// A queue's virtual host and name.
type Key = (String, String);

pub(crate) fn run(client: &ApiClient, options: Options, listener: Listener) -> Done {
    let source = Source::open(&options, client.handling)?;
    source.refuse_if_same(client)?;
    let (mut report, file) = (Report::new(listener, options.dry_run), source.definitions()?);
    let mover = Mover::new(client, &source, &file, Duration::from_secs(options.timeout.into()));
    if options.only != Some(Step::Messages) {
        definitions::copy(client, &source, file.clone(), options.dry_run, &mut report)?;
    }
    if options.only != Some(Step::Definitions) {
        match options.dry_run {
            true => foresee(client, &source, &mut report)?,
            false => move_messages(client, &source, &mover, &mut report)?,
        }
        for (key, count) in source.delayed()? {
            report.left("exchange", &key, count, "they wait in this exchange until they are due");
        }
    }
    report.conclude()
}

/// Reports what a real run would do. It goes by the statistics, since even a passive declaration renews `x-expires`.
fn foresee(client: &ApiClient, source: &Source, report: &mut Report) -> Done {
    let (queues, targets) = (source.estimate()?, targets(client)?);
    for queue in queues.iter().filter(|queue| queue.ready > 0 && obstacles::at_source(queue).is_none()) {
        obstacles::effects(queue).for_each(|effect| report.differs("queue", &queue.key, effect));
    }
    for queue in &queues {
        let overflow = || obstacles::overflow(queue, targets.get(&queue.key)?);
        match obstacles::at_source(queue).or_else(overflow) {
            Some(reason) => report.left("queue", &queue.key, queue.ready, &reason),
            None => report.moved(&queue.key, queue.ready),
        }
        report_held(queue, report);
    }
    Ok(())
}

fn move_messages(client: &ApiClient, source: &Source, mover: &Mover, report: &mut Report) -> Done {
    let (mut reasons, before) = (BTreeMap::new(), targets(client)?);
    for pass in 0..PASSES_MAX {
        let (queues, mut due) = (source.count()?, Vec::new());
        let (targets, under_way) = (targets(client)?, mover.under_way()?);
        for mut queue in queues {
            let obstacle = || match targets.get(&queue.key) {
                Some(target) => obstacles::overflow(&queue, target),
                None => Some("Lockstep has no such queue".into()),
            };
            if under_way.contains_key(&mover.name_for(&queue.key)) {
                // One of its consumers is the shovel of an earlier run.
                queue.consumers = queue.consumers.saturating_sub(1);
                due.push(queue);
            } else if queue.ready > 0 && !reasons.contains_key(&queue.key) {
                match obstacles::at_source(&queue).or_else(obstacle) {
                    Some(reason) => drop(reasons.insert(queue.key, reason)),
                    None => due.push(queue),
                }
            }
        }
        if due.is_empty() {
            break;
        }
        for queue in due.iter().filter(|_| pass == 0) {
            obstacles::effects(queue).for_each(|effect| report.differs("queue", &queue.key, effect));
        }
        let advice = "run this again; if a node was lost, the messages that were on their way may arrive twice";
        reasons.extend(mover.run(due, report).map_err(|cause| format!("the move broke off: {cause}; {advice}"))?);
    }
    mover.clean_up()?;
    for queue in source.count_settled()? {
        let reason = reasons.remove(&queue.key).or_else(|| obstacles::at_source(&queue));
        let reason = reason.unwrap_or("they arrived during the move; stop its publishers".into());
        report.left("queue", &queue.key, queue.ready, &reason);
        report_held(&queue, report);
    }
    for (key, target) in targets(client)? {
        report.overflowed(&key, overflowed(&target).saturating_sub(before.get(&key).map_or(0, overflowed)));
    }
    Ok(())
}

fn report_held(queue: &Queue, report: &mut Report) {
    report.left("queue", &queue.key, queue.unacknowledged, "consumers hold them; stop those, or let them finish");
    report.left("queue", &queue.key, queue.waiting, "they are delayed, or are dead letters that nothing has taken");
    if let Some(error) = queue.error.as_ref().filter(|_| queue.ready == 0) {
        report.uncounted(&queue.key, error);
    } else if queue.consumers > 0 && queue.row["messages"].is_null() {
        report.warn(&queue.key, "it has no statistics, so its consumers may hold messages that are not counted here");
    }
}

/// Returns Lockstep's queues.
fn targets(client: &ApiClient) -> Result<BTreeMap<Key, Value>, Error> {
    client.hang_up();
    Ok(rows(&client.get(&["queues"])?).map(|row| (key_of(row), row.clone())).collect())
}

/// Returns how many messages a queue has lost to its length limit.
fn overflowed(target: &Value) -> u64 {
    rows(&target["fates"]).filter(|it| it["reason"] == "maxlen").map(|it| number(&it["count"])).sum()
}

fn key_of(row: &Value) -> Key {
    (text(&row["vhost"]).into(), text(&row["name"]).into())
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}

fn full_permission(user: &str, virtual_host: &str) -> Value {
    serde_json::json!({ "user": user, "vhost": virtual_host, "configure": ".*", "write": ".*", "read": ".*" })
}
