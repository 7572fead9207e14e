//! Streams in transactions.

use super::super::ready_node;
use super::{declare_stream, offset_of, own_offsets, replay, subscribe};
use crate::client::{Shorthand, body, next, numbered, refusal, table, text};
use lapin::{Channel, Connection, Consumer};

async fn processor(connection: &Connection) -> (Channel, Consumer) {
    let channel = connection.create_channel().await.unwrap();
    channel.tx_select().await.unwrap();
    let arguments = table([("x-stream-offset", text("first")), ("x-stream-reader-name", text("copier"))]);
    let reader = subscribe(&channel, "in", arguments).await.unwrap();
    (channel, reader)
}

/// Copies the next message to both outputs without committing, and returns its offset.
async fn copy((channel, reader): &mut (Channel, Consumer)) -> i64 {
    let delivery = next(reader).await;
    channel.send("amq.fanout", "", &body(&delivery)).await;
    delivery.ack(Default::default()).await.unwrap();
    offset_of(&delivery)
}

#[tokio::test]
async fn an_offset_and_its_publishes_are_stored_together_or_not_at_all() {
    let mut node = ready_node().await;
    let (connection, channel) = node.channel().await;
    declare_stream(&channel, "in", []).await;
    declare_stream(&channel, "out", []).await;
    channel.declare("q").await;
    for output in ["out", "q"] {
        channel.bind(output, "amq.fanout", "").await;
    }
    channel.fill("in", numbered(0..3)).await;

    let (mut winner, mut loser) = (processor(&connection).await, processor(&connection).await);
    assert_eq!((copy(&mut winner).await, copy(&mut loser).await), (0, 0));
    winner.0.tx_commit().await.unwrap();
    let (code, text) = refusal(loser.0.tx_commit().await);
    assert!(code == 406 && text.contains("not where this reader left it"), "{text}");
    assert_eq!(copy(&mut winner).await, 1);
    node.restart();

    let (connection, channel) = node.channel().await;
    let mut successor = processor(&connection).await;
    assert_eq!((copy(&mut successor).await, copy(&mut successor).await), (1, 2));
    successor.0.tx_commit().await.unwrap();
    assert_eq!(replay(&channel, "out").await, own_offsets(0..3));
    assert_eq!(channel.drain("q").await, numbered(0..3));
}
