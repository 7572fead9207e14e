//! The real binary, driven over real sockets by lapin, and by hand where a library would refuse to misbehave.

mod bad_input;
mod client;
mod cluster;
mod consumers;
mod damage;
mod dead_letters;
mod embedded;
mod manual;
mod messaging;
mod operations;
#[allow(dead_code, reason = "each test binary uses a part of it")]
#[path = "../common/peer.rs"]
mod peer;
mod perf;
mod plugins;
mod process;
mod queue_settings;
mod raw;
mod routing;
mod start_up;

use std::time::Duration;

/// Only a test that fails waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `find` finds something.
async fn eventually<T>(what: &str, mut find: impl AsyncFnMut() -> Option<T>) -> T {
    let polling = async {
        loop {
            match find().await {
                Some(found) => return found,
                None => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    };
    tokio::time::timeout(PATIENCE, polling).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("the broker answers")
}
