//! Changing and refusing publishes.

use super::{broker_with, confirming, connect};
use crate::client::{Shorthand, refusal};
use crate::{embedded::drain, soon};
use lockstep::plugin::{Context, Hooks, Plugin, Publish, Result};
use lockstep::{Broker, Error, StartError};

struct Censor;

impl Plugin for Censor {
    const NAME: &str = "censor";
    type Config = ();

    fn hooks(hooks: &mut Hooks<Self>, (): &()) {
        hooks.intercept(Self::judge).intercept(Self::sign);
    }

    async fn start(context: Context, (): ()) -> Result<Self> {
        let channel = context.channel().await?;
        channel.declare_queue("own").await?;
        channel.publish("", "own", "bad").await?.await?;
        Ok(Self)
    }
}

impl Censor {
    async fn judge(&mut self, batch: &mut [Publish]) -> Result {
        // The order of the log is not the hook's to change.
        batch.reverse();
        for publish in batch {
            match &publish.body()[..] {
                b"bad" => publish.refuse("it is bad"),
                b"astray" => publish.redirect("", "q"),
                b"swell" => publish.change(|message| message.with_body(vec![0; 17 << 20])),
                _ => {}
            }
        }
        Ok(())
    }

    async fn sign(&mut self, batch: &mut [Publish]) -> Result {
        for publish in batch {
            assert_ne!(publish.body(), "bad");
            let signature = format!("{} to {}", publish.user().unwrap_or("nobody"), publish.routing_key());
            publish.change(|message| message.with_header("signed", signature));
        }
        Ok(())
    }
}

#[tokio::test]
async fn refused_publishes_are_nacked_in_their_turn_and_the_rest_keep_their_order() {
    let (broker, handle) = broker_with::<Censor>(()).await;
    let connection = connect(&broker, "guest:guest").await.unwrap();
    let channel = confirming(&connection).await;
    let bodies: Vec<_> = (0..3000).map(|it| if it % 7 == 0 { "bad".into() } else { it.to_string() }).collect();
    let mut confirms = Vec::new();
    for body in &bodies {
        confirms.push(channel.send("", "q", body).await);
    }
    for (confirm, body) in confirms.into_iter().zip(&bodies) {
        assert_eq!(soon(confirm).await.unwrap().is_nack(), body == "bad");
    }
    let mut consumer = handle.consume("q").await.unwrap();
    for body in bodies.iter().filter(|body| *body != "bad") {
        let delivery = soon(consumer.next()).await.unwrap().unwrap();
        assert_eq!((&delivery.body()[..], delivery.header("signed")), (body.as_bytes(), Some("guest to q".into())));
        delivery.ack();
    }
}

#[tokio::test]
async fn a_channel_without_confirms_is_closed_with_the_reason_and_its_transaction_is_not_applied() {
    let (broker, handle) = broker_with::<Censor>(()).await;
    let connection = connect(&broker, "guest:guest").await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    channel.tx_select().await.unwrap();
    for (body, is_committed) in [("kept", true), ("torn", false), ("bad", false)] {
        channel.send("", "q", body).await;
        if is_committed {
            channel.tx_commit().await.unwrap();
        }
    }
    let reason = "PRECONDITION_FAILED - the plugin 'censor' refused the message: it is bad";
    assert_eq!(refusal(channel.tx_commit().await), (406, reason.into()));

    let channel = connection.create_channel().await.unwrap();
    channel.send("", "q", "bad").await;
    assert!(channel.count("q").await.is_err());
    assert_eq!(drain(&handle, "q").await, ["kept"]);
}

#[tokio::test]
async fn a_handle_is_told_why_and_goes_on_while_a_plugins_own_is_not_intercepted() {
    let (_broker, channel) = broker_with::<Censor>(()).await;
    let publish = async |key, body| channel.publish("", key, body).await.unwrap().await;
    assert!(matches!(publish("q", "bad").await, Err(Error::Forbidden(reason)) if reason.ends_with("it is bad")));
    assert!(matches!(publish("q", "swell").await, Err(Error::Forbidden(reason)) if reason.contains("max size")));
    publish("nowhere", "astray").await.unwrap();

    let mut transaction = channel.transaction();
    transaction.ack(channel.get("q").await.unwrap().unwrap()).unwrap();
    transaction.publish("", "q", "bad").unwrap();
    assert!(matches!(transaction.commit().await, Err(Error::Forbidden(_))));
    assert_eq!(drain(&channel, "q").await, ["astray"]);
    assert_eq!(drain(&channel, "own").await, ["bad"]);
}

#[tokio::test]
async fn shutdown_keeps_the_last_acks_and_leaves_no_task() {
    let directory = tempfile::tempdir().unwrap();
    let start = async || Broker::builder().data_dir(directory.path()).plugin::<Censor>(()).start().await.unwrap();
    let broker = start().await;
    let channel = broker.channel().await.unwrap();
    let delivery = channel.get("own").await.unwrap().unwrap();
    channel.publish("", "own", "last").await.unwrap();
    delivery.ack();
    broker.shutdown().await;
    assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 0);
    let again = start().await;
    assert_eq!(drain(&again.channel().await.unwrap(), "own").await, ["last", "bad"]);
}

#[tokio::test]
async fn a_plugin_cannot_be_added_twice() {
    let started = Broker::builder().plugin::<Censor>(()).plugin::<Censor>(()).start().await;
    assert!(matches!(started, Err(StartError::Settings(cause)) if cause.contains("'censor' was added twice")));
}

#[tokio::test]
async fn a_direct_reply_passes_the_hooks() {
    let (broker, _handle) = broker_with::<Censor>(()).await;
    let connection = connect(&broker, "guest:guest").await.unwrap();
    let (requester, responder) = (confirming(&connection).await, confirming(&connection).await);
    let (name, no_ack) =
        ("amq.rabbitmq.reply-to", lapin::options::BasicConsumeOptions { no_ack: true, ..Default::default() });
    let mut replies = requester.basic_consume(name.into(), "".into(), no_ack, Default::default()).await.unwrap();
    soon(requester.send_with("", "q", "ask", lapin::BasicProperties::default().with_reply_to(name.into())).await)
        .await
        .unwrap();
    let address = responder.get("q").await.unwrap().properties.reply_to().clone().unwrap();
    for body in ["bad", "good"] {
        assert_eq!(soon(responder.send("", address.as_str(), body).await).await.unwrap().is_nack(), body == "bad");
    }
    let reply = crate::client::next(&mut replies).await;
    assert!(reply.data == b"good" && crate::dead_letters::header(&reply, "signed").is_some());
}

#[tokio::test]
async fn a_message_of_amqp_1_0_keeps_its_sections_when_it_is_changed_and_when_it_is_published_again() {
    use crate::operations::amqp10::Wire;
    use crate::peer::{Peer, encode};
    use lockstep_protocol::wire::amqp10::{Descriptor, Sections};

    let (broker, channel) = broker_with::<Censor>(()).await;
    let socket = tokio::net::TcpStream::connect(broker.amqp_addr().unwrap()).await.unwrap();
    let mut wire = Wire { socket, peer: Peer::new("guest:guest", 0, 100) };
    let sent = encode(|sections| {
        sections.describe(Descriptor::Properties).list(|fields| _ = fields.ulong(7).null().null().string("subject"));
        sections.describe(Descriptor::Value).list(|items| _ = items.symbol("odd"));
    });
    wire.hear().await;
    wire.sender(0, "q").await;
    wire.peer.send(0, None, &sent);
    wire.outcome().await;
    let delivery = channel.get("q").await.unwrap().unwrap();
    channel.publish("", "q", delivery.message().clone()).await.unwrap().await.unwrap();
    wire.peer.receiver(1, "q");
    wire.peer.flow(Some((1, 0, 1, false)));
    let payload = wire.message().await.payload;
    let [sent, got] = [&sent, &payload].map(|it| Sections::checked(it).unwrap());
    assert_eq!((got.properties, got.encoded_body), (sent.properties, sent.encoded_body));
    assert_eq!(got.application_properties.entry("signed").as_text(), Some(&b"nobody to q"[..]));
}
