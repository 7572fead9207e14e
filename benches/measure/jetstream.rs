//! NATS JetStream as a work queue with a sync on every write: the server at `NATS_SERVER`, under `nats bench` at `NATS_CLI`.

use crate::node::free_addresses;
use crate::perf::{Process, with_slow_disk};
use crate::{Result, eventually, median};
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

const RUN_SECONDS: f64 = 3.0;

pub async fn run() -> Result {
    let (Some(server), Some(tool)) = (std::env::var_os("NATS_SERVER"), std::env::var_os("NATS_CLI")) else {
        println!("skipped: set NATS_SERVER to a nats-server of release 2.10 or later, and NATS_CLI to nats 0.3");
        return Ok(());
    };
    for count in [1, 3] {
        let (directory, addresses) = (tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?, free_addresses(2 * count)?);
        let (mut processes, routes) =
            (Vec::new(), Vec::from_iter(addresses[count..].iter().map(|it| format!("nats://{it}"))));
        for number in 0..count {
            let home = directory.path().join(number.to_string());
            let jetstream = json!({ "store_dir": home, "sync_interval": "always" });
            let mut settings =
                json!({ "server_name": format!("n{number}"), "listen": addresses[number], "jetstream": jetstream });
            if count > 1 {
                settings["cluster"] = json!({ "name": "peers", "listen": addresses[count + number], "routes": routes });
            }
            std::fs::write(home.with_extension("json"), serde_json::to_string_pretty(&settings)?)?;
            let mut command = with_slow_disk(server.as_ref());
            processes.push(Process(command.arg("-c").arg(home.with_extension("json")).stderr(Stdio::null()).spawn()?));
        }
        // The tool's own stream would keep the messages that have been acked, which a queue does not.
        let stream = json!({ "name": "q", "subjects": ["q"], "retention": "workqueue", "num_replicas": count });
        let consumer = json!({ "durable_name": "c", "ack_policy": "explicit", "max_ack_pending": 1000 });
        for (subject, body) in
            [("STREAM.CREATE.q", stream), ("CONSUMER.CREATE.q.c", json!({ "stream_name": "q", "config": consumer }))]
        {
            eventually("JetStream", async || {
                ask(&addresses[0], subject, &body).ok().filter(|it| it["error"].is_null())
            })
            .await?;
        }
        for (size, window) in [(16, 1000), (1024, 1000), (65536, 100), (1024, 1)] {
            let ends = [&*addresses[0], &addresses[1 % count]];
            let rate_of = |messages| rate(tool.as_ref(), ends, (size, window), messages);
            // The tool runs for a number of messages, so a short run finds how many fill the time.
            let messages = (rate_of(3000)? * RUN_SECONDS) as usize;
            let rates = (0..5).map(|_| rate_of(messages)).collect::<Result<Vec<_>>>()?;
            println!("{count} nodes, {size} B, a window of {window}: {:.0} messages a second", median(rates));
        }
    }
    Ok(())
}

/// The rate that the consumer reports, while a publisher runs beside it.
fn rate(tool: &Path, [first, second]: [&str; 2], (size, window): (usize, usize), messages: usize) -> Result<f64> {
    let start = |address: &str, action: &str, report: Option<&Path>| {
        let words =
            format!("--server {address} --timeout 60s bench js {action} --stream q --size {size} --msgs {messages}");
        let mut command = Command::new(tool);
        command.args(words.split(' ')).arg("--no-progress").args(report.iter().flat_map(|it| ["--csv".as_ref(), *it]));
        command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().map(Process)
    };
    let report = tempfile::NamedTempFile::new()?;
    let consumer = start(second, "consume --consumer c --batch 1000", Some(report.path()))?;
    let publish = if window == 1 { "pub sync q".into() } else { format!("pub async q --batch {window}") };
    start(first, &publish, None)?.output().and_then(|_| consumer.output())?;
    let report = std::fs::read_to_string(report)?;
    let (names, figures) = report.split_once('\n').ok_or("the report is empty")?;
    let rate = names.split(',').zip(figures.split(',')).find(|(name, _)| *name == "MsgsPerSec");
    Ok(rate.ok_or("the report has no rate")?.1.parse()?)
}

/// Makes one request of JetStream's API, whose answer is a line of JSON.
fn ask(address: &str, subject: &str, body: &Value) -> Result<Value> {
    let (mut socket, body) = (TcpStream::connect(address)?, body.to_string());
    socket.set_read_timeout(Some(Duration::from_secs(2)))?;
    write!(socket, "CONNECT {{}}\r\nSUB answer 1\r\nPUB $JS.API.{subject} answer {}\r\n{body}\r\n", body.len())?;
    let answer = BufReader::new(socket).lines().map_while(std::io::Result::ok).find(|line| line.starts_with('{'));
    Ok(serde_json::from_str(&answer.ok_or("there is no answer")?)?)
}
