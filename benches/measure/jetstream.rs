//! NATS JetStream as a work queue with a sync on every write, from the `nats-server` at `NATS_SERVER`.
//!
//! The client does no more than `lockstep perf` does: it keeps a window of publishes, and acks each delivery.

use crate::node::free_addresses;
use crate::perf::{Process, with_slow_disk};
use crate::{Result, eventually, median};
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Stdio;
use std::time::{Duration, Instant};

const RUN: Duration = Duration::from_secs(4);

pub async fn run() -> Result {
    let Some(server) = std::env::var_os("NATS_SERVER") else {
        println!("skipped: set NATS_SERVER to a nats-server of release 2.10 or later");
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
        let stream = json!({ "name": "q", "subjects": ["q"], "retention": "workqueue", "num_replicas": count });
        let consumer = json!({ "durable_name": "c", "deliver_subject": "deliveries", "ack_policy": "explicit", "max_ack_pending": 1000 });
        for (subject, body) in
            [("STREAM.CREATE.q", stream), ("CONSUMER.CREATE.q.c", json!({ "stream_name": "q", "config": consumer }))]
        {
            eventually("JetStream", async || {
                ask(&addresses[0], subject, &body).ok().filter(|it| it["error"].is_null())
            })
            .await?;
        }
        for (size, window) in [(16, 1000), (1024, 1000), (65536, 100), (1024, 1)] {
            let rates = (0..3)
                .map(|_| rate([&addresses[0], &addresses[1 % count]], size, window))
                .collect::<Result<Vec<_>>>()?;
            println!("{count} nodes, {size} B, a window of {window}: {:.0} messages a second", median(rates));
        }
    }
    Ok(())
}

/// Counts the time from the first publish to the last delivery. An empty message ends the run.
fn rate([first, second]: [&str; 2], size: usize, window: usize) -> Result<f64> {
    let (mut publisher, mut consumer) = (Client::connect(first, "confirms")?, Client::connect(second, "deliveries")?);
    let (began, body) = (Instant::now(), vec![0; size]);
    let consuming = std::thread::spawn(move || -> std::io::Result<f64> {
        for count in 0.. {
            let (reply_to, body) = consumer.next()?;
            consumer.publish(&reply_to, "", b"");
            if body.is_empty() {
                return consumer.flush().map(|()| f64::from(count) / began.elapsed().as_secs_f64());
            }
        }
        Ok(0.0)
    });
    (0..window).for_each(|_| publisher.publish("q", "confirms", &body));
    let mut unconfirmed = window;
    while unconfirmed > 0 {
        let (_, confirm) = publisher.next()?;
        confirm.starts_with(br#"{"stream""#).then_some(()).ok_or(String::from_utf8_lossy(&confirm))?;
        if began.elapsed() < RUN { publisher.publish("q", "confirms", &body) } else { unconfirmed -= 1 }
    }
    publisher.publish("q", "confirms", b"");
    publisher.next()?;
    Ok(consuming.join().map_err(|_| "the consumer failed")??)
}

fn ask(address: &str, subject: &str, body: &Value) -> Result<Value> {
    let mut client = Client::connect(address, "answers")?;
    client.socket.get_ref().set_read_timeout(Some(Duration::from_secs(2)))?;
    client.publish(&format!("$JS.API.{subject}"), "answers", body.to_string().as_bytes());
    Ok(serde_json::from_slice(&client.next()?.1)?)
}

struct Client {
    socket: BufReader<TcpStream>,
    unsent: Vec<u8>,
}

impl Client {
    fn connect(address: &str, subject: &str) -> std::io::Result<Self> {
        let socket = TcpStream::connect(address)?;
        socket.set_nodelay(true).and(socket.set_read_timeout(Some(Duration::from_secs(60))))?;
        let unsent = format!("CONNECT {}\r\nSUB {subject} 1\r\n", json!({ "verbose": false })).into_bytes();
        Ok(Self { socket: BufReader::with_capacity(256 << 10, socket), unsent })
    }

    fn publish(&mut self, subject: &str, reply_to: &str, body: &[u8]) {
        self.unsent.extend([format!("PUB {subject} {reply_to} {}\r\n", body.len()).as_bytes(), body, b"\r\n"].concat());
    }

    fn flush(&mut self) -> std::io::Result<()> {
        self.socket.get_mut().write_all(&std::mem::take(&mut self.unsent))
    }

    /// The next message's reply subject and body.
    fn next(&mut self) -> std::io::Result<(String, Vec<u8>)> {
        loop {
            let mut line = String::new();
            self.socket.buffer().is_empty().then(|| self.flush()).transpose()?;
            self.socket.read_line(&mut line)?;
            match Vec::from_iter(line.split_whitespace())[..] {
                ["MSG", .., reply_to, len] => {
                    let mut body = vec![0; len.parse::<usize>().map_err(std::io::Error::other)? + 2];
                    self.socket.read_exact(&mut body)?;
                    body.truncate(body.len() - 2);
                    return Ok((reply_to.into(), body));
                }
                ["PING"] => self.unsent.extend(b"PONG\r\n"),
                ["INFO", ..] => {}
                _ => return Err(std::io::Error::other(format!("NATS says '{line}'"))),
            }
        }
    }
}
