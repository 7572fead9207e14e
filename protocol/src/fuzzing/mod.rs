//! The bodies of the fuzz targets in `.ci/fuzz`. Each takes any bytes, and panics only if it finds a fault.

pub(crate) mod codecs;
mod dice;
mod host_commands;
mod metadata_commands;
mod mqtt_commands;
mod script;
mod stored;
mod stream_commands;

pub use codecs::{amqp10, amqp091, mqtt, peer_frames, selector, stomp, stream};
pub use script::Script;
pub use stored::{checkpoints, entries, machine};

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_target_finds_a_fault_in_seeded_bytes() {
        let mut random = fastrand::Rng::with_seed(12);
        for _ in 0..100 {
            let mut bytes = vec![0; random.usize(..4000)];
            random.fill(&mut bytes);
            [amqp091, amqp10, selector, mqtt, stomp, stream, peer_frames, entries, checkpoints, machine]
                .into_iter()
                .for_each(|target| target(&bytes));
        }
    }
}
