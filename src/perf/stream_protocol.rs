//! The producers and consumers that use RabbitMQ's stream protocol.

use super::options::STAMP_BYTES;
use super::traffic::{Pace, Run};
use crate::client::{Error, StreamClient, Uri};
use lockstep_protocol::log::Payload;
use lockstep_protocol::reading::Start;
use lockstep_protocol::wire::stream::{ChunkHeader, Code, key};
use std::collections::VecDeque;
use std::sync::Arc;

/// How many chunks a consumer may have on their way, as in RabbitMQ's Java client.
const CREDIT: u16 = 10;

/// A frame takes no further message past this size, which keeps it under a broker's usual limit of 1 MiB.
const FRAME_BYTES: usize = 512 << 10;

/// What comes before the body in an AMQP 1.0 message that has nothing else.
const DATA_SECTION: [u8; 4] = [0x00, 0x53, 0x75, 0xb0];

/// Creates the stream unless it exists.
pub(super) async fn create(uri: &Uri, stream: &str) -> Result<(), Error> {
    let mut client = StreamClient::connect(uri).await?;
    client.call(key::CREATE, &[Code::StreamExists], |it| it.string(stream).u32(0)).await?;
    Ok(client.close().await?)
}

pub(super) async fn delete(uri: &Uri, stream: &str) -> Result<(), Error> {
    let mut client = StreamClient::connect(uri).await?;
    client.call(key::DELETE, &[], |it| it.string(stream)).await?;
    Ok(client.close().await?)
}

pub(super) async fn producer(uri: &Uri, stream: &str) -> Result<StreamClient, Error> {
    let mut client = StreamClient::connect(uri).await?;
    client.call(key::DECLARE_PUBLISHER, &[], |it| it.u8(0).string("").string(stream)).await?;
    Ok(client)
}

pub(super) async fn consumer(uri: &Uri, stream: &str, start: Start) -> Result<StreamClient, Error> {
    let mut client = StreamClient::connect(uri).await?;
    client.call(key::SUBSCRIBE, &[], |it| it.u8(0).string(stream).start(start).u16(CREDIT).u32(0)).await?;
    Ok(client)
}

pub(super) async fn produce(mut client: StreamClient, run: Arc<Run>) -> Result<(), Error> {
    let (size, mut pace) = (run.options.size, Pace::new(&run));
    let mut message = [&DATA_SECTION[..], &size.to_be_bytes(), &run.body()].concat();
    let batch_size = (FRAME_BYTES / message.len()).clamp(1, run.options.batch_size.into());
    // Confirms come in the order of their publishes.
    let mut unconfirmed = VecDeque::new();
    loop {
        pace.wake();
        while let count @ 1.. = pace.room(client.unwritten(), unconfirmed.len()).min(batch_size) {
            client.send(key::PUBLISH, |fields| {
                fields.u8(0).u32(count as u32);
                for _ in 0..count {
                    let stamp = pace.send();
                    message[8..][4..STAMP_BYTES].copy_from_slice(&stamp.to_be_bytes());
                    fields.u64(pace.sent).bytes(&message);
                    unconfirmed.push_back(stamp);
                }
                fields
            });
        }
        if pace.pause(unconfirmed.len()) {
            return Ok(client.close().await?);
        }
        tokio::select! {
            result = client.transfer() => result?,
            () = pace.is_due() => {}
        }
        let (now, mut tally) = (run.micros(), run.tally.lock());
        while let Some(mut frame) = client.receive()? {
            let (_publisher, count) = (frame.fields.0.u8()?, frame.fields.0.u32()?);
            *if frame.key == key::PUBLISH_CONFIRM { &mut tally.confirmed } else { &mut tally.nacked } +=
                u64::from(count);
            for due in unconfirmed.drain(..unconfirmed.len().min(count as usize)) {
                tally.confirm_latency += now.saturating_sub(due);
            }
        }
    }
}

pub(super) async fn consume(mut client: StreamClient, run: Arc<Run>) -> Result<(), Error> {
    let mut stop = run.stops_consumers.subscribe();
    while !*stop.borrow_and_update() {
        {
            let (now, mut tally, mut chunks) = (run.micros(), run.tally.lock(), 0);
            while let Some(mut frame) = client.receive()? {
                let input = &mut frame.fields.0;
                let header = input.u8().and_then(|_subscription| ChunkHeader::read(input))?;
                for _ in 0..header.payloads {
                    let body = Payload::read(input)?.open().ok().and_then(|message| message.get(8..));
                    body.and_then(|it| run.due_of(it))
                        .into_iter()
                        .for_each(|due| tally.delivery_latency += now.saturating_sub(due));
                }
                (tally.received, chunks) = (tally.received + u64::from(header.messages), chunks + 1);
            }
            if chunks > 0 {
                client.send(key::CREDIT, |it| it.u8(0).u16(chunks));
            }
        }
        tokio::select! {
            result = client.transfer() => result?,
            _ = stop.changed() => {}
        }
    }
    Ok(client.close().await?)
}
