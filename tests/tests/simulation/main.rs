//! A deterministic simulation of both sides, checked against a model of the cluster. It calls the step functions
//! that the programs call, and stands in only for sockets, clocks and the apiserver.
//!
//! `HOLDFAST_SEEDS=100000` runs more seeds, and `HOLDFAST_SEED=17` replays one and prints its frames.

mod cloud;
mod edge;
mod erasure;
mod informer;
mod link;
mod model;
mod readers;
mod reflectors;
mod rights;
mod rules;
mod schedule;
mod view;
mod watchers;
mod world;

use std::sync::atomic::{AtomicU64, Ordering};

use self::world::{Counts, Simulation};

fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

/// Runs the seeds on all cores. A simulation in which nothing is ever served would pass too, so each of `expected`
/// must have happened often enough.
fn run_seeds(seeds: u64, run: fn(u64) -> Counts, expected: &[&str]) {
    if let Some(seed) = variable("HOLDFAST_SEED") {
        println!("{:?}", run(seed));
        return;
    }
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    let next_seed = AtomicU64::new(0);
    let run_one = |seed| {
        std::panic::catch_unwind(|| run(seed)).unwrap_or_else(|_| {
            // One failure is enough, so the other threads stop too.
            next_seed.store(u64::MAX / 2, Ordering::Relaxed);
            panic!("replay with: HOLDFAST_SEED={seed} cargo test --test simulation {test}")
        })
    };
    let work = || {
        std::iter::repeat_with(|| next_seed.fetch_add(1, Ordering::Relaxed))
            .take_while(|&seed| seed < seeds)
            .map(run_one)
            .collect::<Vec<_>>()
    };
    let counts: Vec<Counts> = std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..std::thread::available_parallelism().unwrap().get()).map(|_| scope.spawn(work)).collect();
        threads.into_iter().flat_map(|thread| thread.join().expect("a seed has failed")).collect()
    });
    for name in expected {
        let total: u64 = counts.iter().filter_map(|counts| counts.get(name)).sum();
        println!("{name}: {total}");
        assert!(total >= seeds / 10, "too few of: {name}");
    }
}

fn seeds() -> u64 {
    variable("HOLDFAST_SEEDS").unwrap_or(1000)
}

#[test]
fn the_promises_hold_for_every_seed() {
    let expected = [
        "fresh read",
        "offline read",
        "event",
        "catch-up",
        "resync",
        "shared version",
        "resumed watch",
        "expired watch",
        "read with a token",
        "refused read",
        "withdrawn grant",
        "retired token",
        "trimmed log",
        "chunk",
        "resumed frame",
    ];
    run_seeds(seeds(), |seed| Simulation::new(seed).run(), &expected);
}

#[test]
fn the_promises_hold_with_a_view_and_a_store_that_fails() {
    let expected =
        ["object of the view", "watch resumed in the view", "ended view", "forwarded watch", "replaced store"];
    run_seeds(seeds() / 5, run_with_views, &expected);
}

fn run_with_views(seed: u64) -> Counts {
    let mut simulation = Simulation::new(seed);
    simulation.at_each_edge(|this| this.edge.view = Some(Default::default()));
    simulation.run()
}

#[test]
fn a_seed_replays() {
    assert_eq!(Simulation::new(7).run(), Simulation::new(7).run());
    assert_eq!(run_with_views(7), run_with_views(7));
}
