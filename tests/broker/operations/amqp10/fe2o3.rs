//! The client fe2o3-amqp, with lapin at the other end.

use super::super::ready_cluster;
use crate::client::{Shorthand, body, next};
use crate::{process::Node, soon};
use fe2o3_amqp::connection::ConnectionHandle;
use fe2o3_amqp::session::SessionHandle;
use fe2o3_amqp::transaction::{
    Controller, Transaction, TransactionDischarge, TransactionPosting, TransactionRetirement,
};
use fe2o3_amqp::types::messaging::{Data, Message, MessageId, Properties, Source};
use fe2o3_amqp::{Connection, Receiver, Sender, Session};
use lapin::BasicProperties;

async fn begin(node: &Node) -> (ConnectionHandle<()>, SessionHandle<()>) {
    let mut connection = Connection::open("fe2o3", format!("amqp://guest:guest@{}", node.amqp).as_str()).await.unwrap();
    let session = Session::begin(&mut connection).await.unwrap();
    (connection, session)
}

#[tokio::test]
async fn it_sends_on_one_node_and_passes_messages_on_in_transactions_on_another() {
    let nodes = ready_cluster().await;
    let ((_first, mut sending), (mut second, mut working)) = (begin(&nodes[0]).await, begin(&nodes[1]).await);
    let mut sender = Sender::attach(&mut sending, "in", "work").await.unwrap();
    let large = "x".repeat(300_000);
    assert!(soon(sender.send(large.as_str())).await.unwrap().is_accepted());

    let mut receiver = Receiver::attach(&mut working, "work", "/queues/work").await.unwrap();
    let mut results = Sender::attach(&mut working, "out", "done").await.unwrap();
    let controller = Controller::attach(&mut working, "control").await.unwrap();
    let delivery = soon(receiver.recv::<String>()).await.unwrap();
    assert_eq!(*delivery.body(), large);
    for (result, commits) in [("undone", false), ("done", true)] {
        let transaction = Transaction::declare(&controller, None).await.unwrap();
        transaction.post(&mut results, Message::builder().data(result.as_bytes().to_vec()).build()).await.unwrap();
        if commits {
            transaction.accept(&mut receiver, &delivery).await.unwrap();
            soon(transaction.commit()).await.unwrap();
        } else {
            soon(transaction.rollback()).await.unwrap();
        }
    }
    soon(receiver.close()).await.unwrap();
    soon(working.end()).await.unwrap();
    soon(second.close()).await.unwrap();
    assert_eq!([nodes[2].take_all("work").await, nodes[2].take_all("done").await], [vec![], vec!["done"]]);
}

#[tokio::test]
async fn it_asks_and_answers_a_client_of_0_9_1() {
    let node = Node::alone();
    let ((_lapin, channel), (_connection, mut session)) = (node.channel().await, begin(&node).await);
    channel.declare("requests").await;
    channel.declare("answers").await;
    let source = Source::builder().dynamic(true).build();
    let mut replies = Receiver::builder().name("replies").source(source).attach(&mut session).await.unwrap();
    let address = replies.source().as_ref().unwrap().address.clone().unwrap();
    let mut relay = Sender::builder()
        .name("relay")
        .target(fe2o3_amqp::types::messaging::Target::default())
        .attach(&mut session)
        .await
        .unwrap();
    let properties = Properties::builder().to("/queues/requests").reply_to(address).correlation_id(7u64).build();
    soon(relay.send(Message::builder().properties(properties).data(b"ping".to_vec()).build())).await.unwrap();

    let request = channel.get("requests").await.unwrap();
    let (reply_to, id) =
        (request.properties.reply_to().clone().unwrap(), request.properties.correlation_id().clone().unwrap());
    assert_eq!((body(&request), id.as_str()), ("ping".into(), "7"));
    let properties = BasicProperties::default().with_correlation_id(id).with_reply_to("answers".into());
    channel.send_with("", reply_to.as_str(), "pong", properties).await;

    let reply = soon(replies.recv::<Data>()).await.unwrap().into_message();
    let Properties { reply_to, correlation_id, .. } = reply.properties.unwrap();
    assert_eq!((&reply.body.0[..], correlation_id), (&b"pong"[..], Some(MessageId::String("7".into()))));
    let properties = Properties::builder().to(reply_to.unwrap()).build();
    soon(relay.send(Message::builder().properties(properties).data(b"thanks".to_vec()).build())).await.unwrap();
    assert_eq!(body(&next(&mut channel.subscribe("answers").await).await), "thanks");

    soon(replies.close()).await.unwrap();
    assert_eq!(node.fetch("queues").await.as_array().unwrap().len(), 2);
}
