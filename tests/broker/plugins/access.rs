//! Authenticating and authorising.

use super::{broker_with, confirming, connect};
use crate::client::{Shorthand, refusal, table, text};
use crate::embedded::drain;
use lapin::{BasicProperties, ExchangeKind, types::AMQPValue};
use lockstep::plugin::{Access, Context, Hooks, Login, Plugin, Resource, Result};

/// Anybody with the password gets in, and may do anything but name what is secret.
struct Doorman;

impl Plugin for Doorman {
    const NAME: &str = "doorman";
    type Config = ();

    fn hooks(hooks: &mut Hooks<Self>, (): &()) {
        hooks.authenticate(Self::admit).authorize(Self::guard);
    }

    async fn start(_: Context, (): ()) -> Result<Self> {
        Ok(Self)
    }
}

impl Doorman {
    async fn admit(&mut self, logins: &mut [Login]) -> Result {
        logins.sort_by(|left, right| left.user().cmp(right.user()));
        for login in logins.iter_mut().filter(|login| login.user() != "guest") {
            assert!(!format!("{login:?}").contains("sesame"));
            if login.has_password("sesame") { login.accept() } else { login.refuse("that is not the word") }
        }
        Ok(())
    }

    async fn guard(&mut self, batch: &mut [Access]) -> Result {
        for access in batch {
            let is_barred = match access.resource() {
                Resource::Queue(name) | Resource::Exchange(name) => {
                    name == "secret" || access.routing_key() == Some("secret")
                }
                _ => access.user() == "stranger",
            };
            if is_barred {
                access.deny("keep out");
            }
        }
        Ok(())
    }
}

#[tokio::test]
async fn each_login_gets_its_own_verdict_and_the_undecided_go_to_the_brokers_users() {
    let (broker, _) = broker_with::<Doorman>(()).await;
    let attempts = (0..40).map(|number| {
        let (broker, password) = (broker.clone(), ["sesame", "barley"][number % 2]);
        tokio::spawn(async move { connect(&broker, &format!("user{number}:{password}")).await.is_ok() })
    });
    for (number, attempt) in attempts.collect::<Vec<_>>().into_iter().enumerate() {
        assert_eq!(attempt.await.unwrap(), number % 2 == 0);
    }
    connect(&broker, "guest:guest").await.unwrap();
    assert_eq!(refusal(connect(&broker, "guest:sesame").await).0, 403);
    let (code, reason) = refusal(connect(&broker, "stranger:sesame").await);
    assert_eq!((code, &*reason), (530, "NOT_ALLOWED - access to vhost '/' refused for user 'stranger': keep out"));
}

#[tokio::test]
async fn every_way_to_a_resource_is_checked_under_its_real_name() {
    let (broker, handle) = broker_with::<Doorman>(()).await;
    handle.declare_queue("secret").await.unwrap();
    handle.publish("", "secret", "kept").await.unwrap().await.unwrap();
    let connection = connect(&broker, "ali:sesame").await.unwrap();
    for way in 0.. {
        let channel = confirming(&connection).await;
        // From here on, an empty name stands for it.
        channel.count("secret").await.unwrap();
        let copied = table([("BCC", AMQPValue::FieldArray(vec![text("secret")].into()))]);
        let (secret, none) = (|| "secret".into(), || table([]));
        let result = match way {
            0 => channel.declare_with("secret", none()).await.map(drop),
            1 => channel.declare_with("leak", table([("x-dead-letter-exchange", text("secret"))])).await.map(drop),
            2 => channel.queue_delete("sec\nret".into(), Default::default()).await.map(drop),
            3 => channel.queue_purge("".into(), Default::default()).await.map(drop),
            4 => channel.basic_get(secret(), Default::default()).await.map(drop),
            5 => channel.basic_consume(secret(), "".into(), Default::default(), none()).await.map(drop),
            6 => channel.queue_bind(secret(), "amq.fanout".into(), "key".into(), Default::default(), none()).await,
            7 => channel.queue_unbind("q".into(), secret(), "key".into(), none()).await,
            8 => channel.exchange_declare(secret(), ExchangeKind::Topic, Default::default(), none()).await,
            9 => channel.exchange_delete(secret(), Default::default()).await,
            10 => channel.exchange_bind(secret(), "amq.topic".into(), "".into(), Default::default(), none()).await,
            11 => channel.send("", "secret", "").await.await.map(drop),
            12 => channel.send_with("", "q", "", BasicProperties::default().with_headers(copied)).await.await.map(drop),
            13 => {
                let outlet =
                    table([("x-dead-letter-exchange", text("")), ("x-dead-letter-routing-key", text("secret"))]);
                channel.declare_with("leak", outlet).await.map(drop)
            }
            _ => break,
        };
        let (code, reason) = refusal(result);
        assert!(code == 403 && reason.ends_with("refused for user 'ali': keep out"), "way {way}: {reason}");
    }
    let channel = confirming(&connection).await;
    channel.fill("q", ["allowed"]).await;
    assert_eq!(channel.drain("q").await, ["allowed"]);
    assert_eq!(drain(&handle, "secret").await, ["kept"]);
}
