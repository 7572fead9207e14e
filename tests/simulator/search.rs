//! Random clients under random faults. Each seed has its own cluster, and its own mix of features.

use crate::faults::Nemesis;
use crate::features::{self, Kind, Operator, TIMED_STEP_MAX};
use crate::workload::{EVERY_ROLE, Workload, detour};
use crate::world::{Shape, World, log};
use lockstep_protocol::limits::ALLOWANCE_DEFAULT;
use std::sync::atomic::{AtomicU64, Ordering};

/// The seeds below these are run by the test of replaying.
const SEEDS_DEFAULT: &str = "3..32";

struct Mix {
    shape: Shape,
    features: Vec<Kind>,
    has_detour: bool,
    /// If members come and go, the fewest replicas that the operator leaves.
    least_replicas: Option<usize>,
}

impl Mix {
    /// One seed in sixteen has everything. In the others each part is rare, so that none hides the faults of another.
    fn of(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(!seed);
        let mut is_in = |odds: u8| random.u8(..odds) == 0 || seed.is_multiple_of(16);
        let (features, has_detour, changes_members) =
            (Vec::from_iter(features::ALL.into_iter().filter(|_| is_in(4))), is_in(5), is_in(6));
        let (founders, least_replicas) = match changes_members {
            true => [(3, Some(3)), (1, Some(1)), (3, Some(1)), (4, Some(3))][random.usize(..4)],
            false => ([3, 3, 1, 3, 5, 3][random.usize(..6)], None),
        };
        let plugins = features.iter().filter_map(|it| it.plugin).chain(has_detour.then_some(detour::plugin as _));
        let shape = Shape {
            founders,
            spares: if changes_members { 5 - founders } else { 0 },
            plugins: plugins.map(|plugin| plugin()).collect(),
            // With the lower ones, ordinary requests are deferred.
            allowance: [ALLOWANCE_DEFAULT, ALLOWANCE_DEFAULT, 150, 10][random.usize(..4)],
            slow_applier: random.bool().then(|| random.usize(..founders)),
            has_mqtt: true,
        };
        Self { shape, features, has_detour, least_replicas }
    }
}

/// Gives what was logged, which ends with a summary of all that the clients saw.
fn run(seed: u64) -> Vec<String> {
    let Mix { shape, features: kinds, has_detour, least_replicas } = Mix::of(seed);
    let (mut world, names) = (World::of(&shape, seed), Vec::from_iter(kinds.iter().map(|kind| kind.name)));
    log::note(format_args!("the run has {shape} and {names:?}"));
    if has_detour {
        detour::declare(&mut world);
    }
    let mut features = Vec::from_iter(kinds.iter().map(|kind| (kind.begin)(&mut world)));
    let (mut workload, mut nemesis) = (Workload::begin(&mut world, EVERY_ROLE), Nemesis::new(&mut world));
    world.step_millis = 1..=[10, 20, 40][world.random.usize(..3)];
    if kinds.iter().any(|kind| kind.is_timed) {
        nemesis.spare_the_clocks();
        world.step_millis = 1..=TIMED_STEP_MAX;
    }
    if let Some(least) = least_replicas {
        nemesis.may_damage = least >= 3;
        features.push(Box::new(Operator::new(least)));
    }
    let end = world.now + world.random.u64(if least_replicas.is_some() { 6000..16_000 } else { 2000..8000 });
    world.run_until("the faults to end", |world| {
        nemesis.step(world);
        features.iter_mut().for_each(|feature| feature.step(world));
        workload.step(world);
        world.now >= end
    });
    workload.wind_down(&mut world);
    features.iter_mut().for_each(|feature| feature.wind_down(&mut world));

    if shape.founders + shape.spares > 3 {
        log::note(format_args!("every host is to have every replica"));
        // A snapshot's pieces are tiny here, so with longer steps one can take a minute.
        world.step_millis = 1..=10;
        world.gather(&Vec::from_iter(kinds.iter().filter_map(|kind| kind.virtual_host)));
    }
    world.catch_up_everywhere();
    for feature in features {
        feature.judge(&mut world);
    }
    workload.judge(&mut world);
    log::lines()
}

/// `SEEDS=1000..21000` sets the range, and `SEEDS=7` replays one.
#[test]
fn no_seed_breaks_a_promise() {
    let seeds = std::env::var("SEEDS").unwrap_or(SEEDS_DEFAULT.into());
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
    assert!(failing.is_empty(), "failing seeds: {failing:?}; replay one with SEEDS=<seed> SIM_LOG=1");
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..3 {
        let (first, second) = (run(seed), run(seed));
        first.iter().zip(&second).for_each(|(first, second)| assert_eq!(first, second, "seed {seed}"));
        assert_eq!(first.len(), second.len());
    }
}
