//! A deterministic simulation of both sides, checked against a model of the cluster. It calls the step functions
//! that the programs call, and stands in only for sockets, clocks and the apiserver.
//!
//! `HOLDFAST_SEEDS=100000` runs more seeds, and `HOLDFAST_SEED=17` replays one and prints its frames.

mod cloud;
mod edge;
mod informer;
mod link;
mod model;
mod readers;
mod rights;
mod rules;
mod schedule;
mod watchers;
mod world;

use std::sync::atomic::{AtomicU64, Ordering};

use self::world::{Counts, Simulation};

fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

/// The next seed that no thread has taken.
static NEXT: AtomicU64 = AtomicU64::new(0);

fn run(seed: u64) -> Counts {
    std::panic::catch_unwind(|| Simulation::new(seed).run()).unwrap_or_else(|_| {
        // One failure is enough, so the other threads stop too.
        NEXT.store(u64::MAX / 2, Ordering::Relaxed);
        panic!("replay with: HOLDFAST_SEED={seed} cargo test --test simulation")
    })
}

#[test]
fn the_promises_hold_for_every_seed() {
    if let Some(seed) = variable("HOLDFAST_SEED") {
        println!("{:?}", run(seed));
        return;
    }
    let seeds = variable("HOLDFAST_SEEDS").unwrap_or(1000);
    let work = || {
        std::iter::repeat_with(|| NEXT.fetch_add(1, Ordering::Relaxed))
            .take_while(|&seed| seed < seeds)
            .map(run)
            .collect::<Vec<_>>()
    };
    let counts: Vec<Counts> = std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..std::thread::available_parallelism().unwrap().get()).map(|_| scope.spawn(work)).collect();
        threads.into_iter().flat_map(|thread| thread.join().expect("a seed has failed")).collect()
    });
    // A simulation in which nothing is ever served would pass too.
    for name in [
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
    ] {
        let total: u64 = counts.iter().filter_map(|counts| counts.get(name)).sum();
        println!("{name}: {total}");
        assert!(total >= seeds / 10, "too few of: {name}");
    }
}

#[test]
fn a_seed_replays() {
    assert_eq!(run(7), run(7));
}
