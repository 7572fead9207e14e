//! An application inside one of the nodes.

use super::plain;
use crate::client::numbered;
use crate::world::World;
use lockstep_actors::handles::Error;
use std::sync::{Arc, atomic::AtomicBool, atomic::Ordering};

#[test]
fn a_handle_outlives_its_errors_and_a_partition_and_its_stale_transaction_is_refused_whole() {
    let mut world = World::new(3, 1);
    let [own, other] = world.roles();
    world.fill(other, "q", plain(), numbered(0..2));
    let (process, is_healed) = (world.hosts[own].process.as_ref().unwrap(), Arc::new(AtomicBool::new(false)));
    let (opener, healing) = (process.node.opener(), is_healed.clone());
    let application = process.runtime.spawn(async move {
        let channel = opener.channel().await.unwrap();
        assert!(matches!(channel.publish("missing", "", "").await.unwrap().await, Err(Error::NotFound(_))));
        let mut transaction = channel.transaction();
        transaction.ack(channel.get("q").await.unwrap().unwrap()).unwrap();
        transaction.publish("", "q", "never").unwrap();
        while !healing.load(Ordering::Relaxed) {
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
        assert!(matches!(transaction.commit().await, Err(Error::Invalid(cause)) if cause.contains("taken back")));
        channel.publish("", "q", "2").await.unwrap().await.unwrap();
    });
    world.wait_for_ready(other, "q", 1);
    world.isolate(own);
    world.wait_for_ready(other, "q", 2);
    world.heal();
    is_healed.store(true, Ordering::Relaxed);
    world.run_until("the application", |_| application.is_finished());
    assert_eq!(world.drain(other, "q"), numbered(0..3));
    world.wait_for_checkpoint();
    world.assert_replicas_identical();
}
