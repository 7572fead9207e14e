//! How fast an emptied node catches up from far away, beside what its disk can write.

use crate::node::{MIB, Node};
use crate::{Result, perf};
use std::io::Write;
use std::time::{Duration, Instant};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, tcp};
use tokio::sync::mpsc;

/// In each direction.
const DELAY: Duration = Duration::from_millis(20);
const READ_BYTES: usize = 1 << 20;

pub async fn run() -> Result {
    for (mebibytes, is_log_cut) in [(100, true), (1024, true), (1024, false)] {
        let mut nodes = Node::distant_cluster::<3>(async |address| Ok(delay(address).await?)).await?;
        let [source, _, emptied] = &mut nodes;
        if is_log_cut {
            perf::rate(&source.uri(), "-u gone -s 1024 -c 10000 -q 10000 -C 150000")?;
            crate::eventually("a collection", async || (source.disk_bytes() < 16.0 * MIB).then_some(())).await?;
        }
        emptied.kill();
        emptied.remove_messages()?;
        let count = mebibytes * 1024;
        perf::rate(&source.uri(), &format!("-u backlog -y 0 -s 1024 -c 10000 -C {count}"))?;
        // The checkpoint that follows the load is the snapshot.
        tokio::time::sleep(Duration::from_secs(15)).await;
        let (disk, began) = (disk_rate(mebibytes)?, Instant::now());
        emptied.start()?;
        let serves = async || emptied.http("GET", "health/checks/is-in-service").ok();
        crate::eventually("it to serve", serves).await?;
        let (time, memory) = (began.elapsed(), emptied.peak_bytes()? / MIB);
        emptied.queue_when("backlog", |queue| queue["messages"] == count).await?;
        let rate = mebibytes as f64 / time.as_secs_f64();
        let has_bodies = emptied.files().iter().any(|file| file.extension().is_some_and(|it| it == "bodies"));
        let way = if has_bodies { "a snapshot" } else { "the log" };
        println!(
            "{mebibytes} MiB from {way} in {time:.2?} from its start: {rate:.0} MiB/s, with {memory:.0} MiB of memory; the disk writes {disk:.0}"
        );
    }
    Ok(())
}

/// In MiB a second, with a sync after every 16.
fn disk_rate(mebibytes: usize) -> Result<f64> {
    let (mut file, bytes) =
        (tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR"))?, Vec::from_iter((0..16 << 20).map(|_| fastrand::u8(..))));
    let began = Instant::now();
    (0..mebibytes / 16).try_for_each(|_| file.write_all(&bytes).and_then(|()| file.sync_data()))?;
    Ok((mebibytes / 16 * 16) as f64 / began.elapsed().as_secs_f64())
}

/// Gives an address that leads to this one, with the delay.
async fn delay(address: String) -> std::io::Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let own = listener.local_addr()?.to_string();
    tokio::spawn(async move {
        while let Ok((near, _)) = listener.accept().await {
            let Ok(far) = TcpStream::connect(&address).await else { continue };
            let _ = near.set_nodelay(true).and(far.set_nodelay(true));
            let ((from_near, to_near), (from_far, to_far)) = (near.into_split(), far.into_split());
            tokio::spawn(pass_on(from_near, to_far));
            tokio::spawn(pass_on(from_far, to_near));
        }
    });
    Ok(own)
}

async fn pass_on(mut from: tcp::OwnedReadHalf, mut to: tcp::OwnedWriteHalf) {
    let (sender, mut on_their_way) = mpsc::unbounded_channel();
    let read = async move {
        let mut buffer = bytes::BytesMut::with_capacity(READ_BYTES);
        while from.read_buf(&mut buffer).await.is_ok_and(|count| count > 0) {
            let _ = sender.send((tokio::time::Instant::now() + DELAY, buffer.split()));
            buffer.reserve(READ_BYTES / 4);
        }
    };
    let write = async move {
        while let Some((due, bytes)) = on_their_way.recv().await {
            tokio::time::sleep_until(due).await;
            to.write_all(&bytes).await?;
        }
        std::io::Result::Ok(())
    };
    let _ = tokio::join!(read, write);
}
