//! Random clients under random faults.

use crate::faults::Nemesis;
use crate::upgrades::Upgrader;
use crate::workload::{EVERY_ROLE, Workload, world_with_plugin};
use crate::world::{World, log};
use std::sync::atomic::{AtomicU64, Ordering};

const SEEDS_DEFAULT: &str = "0..24";

/// Gives what was logged, which ends with a summary of all that the clients saw.
fn run(seed: u64) -> Vec<String> {
    let build = if seed.is_multiple_of(5) { world_with_plugin } else { World::new };
    let mut world = build([3, 3, 1, 3, 5, 3][seed as usize % 6], seed);
    let mut workload = Workload::begin(&mut world, EVERY_ROLE);
    let (mut nemesis, mut upgrader) = (Nemesis::new(&mut world), Upgrader::new(&mut world));
    world.step_millis = 1..=[10, 20, 40][world.random.usize(..3)];
    let end = world.now + world.random.u64(2000..8000);
    world.run_until("the faults to end", |world| {
        nemesis.step(world);
        upgrader.step(world);
        workload.step(world);
        world.now >= end
    });
    workload.finish(&mut world);
    log::lines()
}

/// `SEEDS=1000..21000` sets the range, and `SEEDS=7` replays one.
#[test]
fn no_seed_breaks_a_promise() {
    search("SEEDS", SEEDS_DEFAULT, |seed| drop(run(seed)));
}

/// Tries the seeds that the variable names, on every core.
pub fn search(variable: &str, default: &str, run: fn(u64)) {
    let seeds = std::env::var(variable).unwrap_or(default.into());
    let number = |text: &str| text.parse::<u64>().expect("the seeds are a number, or FIRST..END");
    let (first, end) =
        seeds.split_once("..").map_or_else(|| (number(&seeds), number(&seeds) + 1), |(a, b)| (number(a), number(b)));
    let next = AtomicU64::new(first);
    let search = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|seed| *seed < end);
        let seeds = seeds.inspect(|seed| {
            if *seed > first && seed.is_multiple_of(1000) {
                eprintln!("at seed {seed}");
            }
        });
        let failing = seeds.filter(|seed| std::panic::catch_unwind(|| run(*seed)).is_err());
        failing.inspect(|seed| eprintln!("seed {seed} failed\n")).take(5).collect::<Vec<_>>()
    };
    let failing: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..std::thread::available_parallelism().unwrap().get()).map(|_| scope.spawn(search)).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert!(failing.is_empty(), "failing seeds: {failing:?}; replay one with {variable}=<seed> SIM_LOG=1");
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 100..106 {
        let (first, second) = (run(seed), run(seed));
        first.iter().zip(&second).for_each(|(first, second)| assert_eq!(first, second, "seed {seed}"));
        assert_eq!(first.len(), second.len());
    }
}
