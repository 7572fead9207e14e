//! Plugins in a broker in this process, met by lapin and by handles.

mod access;
mod custom_binary;
mod events;
mod exchanges;
mod failures;
mod interception;

use crate::soon;
use lockstep::plugin::Plugin;
use lockstep::{Broker, Channel};

/// A broker with the queue `q`, and a handle to it.
async fn broker_with<P: Plugin>(config: P::Config) -> (Broker, Channel) {
    let broker = Broker::builder().amqp_addr("127.0.0.1:0").plugin::<P>(config).start().await.unwrap();
    let channel = broker.channel().await.unwrap();
    soon(channel.declare_queue("q")).await.unwrap();
    (broker, channel)
}

async fn connect(broker: &Broker, credentials: &str) -> lapin::Result<lapin::Connection> {
    let url = format!("amqp://{credentials}@{}/%2f", broker.amqp_addr().unwrap());
    soon(lapin::Connection::connect(&url, Default::default())).await
}

async fn confirming(connection: &lapin::Connection) -> lapin::Channel {
    let channel = connection.create_channel().await.unwrap();
    channel.confirm_select(Default::default()).await.unwrap();
    channel
}
