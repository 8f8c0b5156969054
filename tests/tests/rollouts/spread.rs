//! A Deployment with `Recreate` whose replicas are in several shops.

use holdfast_tests::workloads::Shape;

use crate::cluster::{Flaw, Placement, Spec};
use crate::device::GRACE_PERIOD;
use crate::world::{Fault, World};
use crate::{OUTAGE, SWAP, cost, settle, version, with_each_fault};

/// The ticks in which a node's word that it has stopped reaches the others.
const ROUND_TRIP: u32 = 2;

fn chain(shops: usize, placement: Placement) -> World {
    World::new(Spec {
        shape: Shape::Recreate,
        nodes: shops,
        replicas: shops,
        placement,
        stops_first: false,
        falls_back: false,
    })
}

fn longest_closed(world: &World) -> u32 {
    world.shops.iter().map(|shop| shop.closed).max().unwrap()
}

#[test]
fn a_fault_at_any_tick_closes_no_shop_for_longer_than_a_grace_period() {
    let mut world = chain(3, Placement::Spreads);
    world.ship(version(2, Flaw::None));
    let mut cuts_that_mix = 0;
    with_each_fault(world, 40, |mut world, fault, story| {
        settle(&mut world, story);
        let limit = SWAP + GRACE_PERIOD + ROUND_TRIP + cost(fault);
        assert!(longest_closed(&world) <= limit, "{story}: closed for {}", longest_closed(&world));
        cuts_that_mix += u32::from(world.was_mixed && matches!(fault, Fault::Cut { ticks: OUTAGE }));
    });
    // Only a shop that has said it is prepared, and then does not hear that all are, is left behind.
    assert!(cuts_that_mix <= ROUND_TRIP, "{cuts_that_mix}");
}

#[test]
fn no_shop_stops_while_another_is_on_hold_or_offline() {
    for is_offline in [false, true] {
        let mut world = chain(2, Placement::Spreads);
        world.shops[0].device.is_on_hold = true;
        world.ship(version(2, Flaw::None));
        world.run(60);
        // The second shop has taken its pod out of the cluster by now.
        world.shops[1].device.is_on_hold = !is_offline;
        world.strike(1, Fault::Cut { ticks: if is_offline { 100 } else { 1 } });
        world.run(20);
        world.shops[0].device.is_on_hold = false;
        world.run(60);
        assert_eq!(longest_closed(&world), 0, "{is_offline}");
        world.shops[1].device.is_on_hold = false;
        settle(&mut world, "two shops");
        assert!(longest_closed(&world) <= SWAP + ROUND_TRIP && !world.was_mixed, "{is_offline}");
    }
}

#[test]
fn no_shop_stops_for_a_version_that_cannot_start() {
    for flaw in [Flaw::NoImage, Flaw::NoSecret, Flaw::NoRoom] {
        let mut world = chain(2, Placement::Spreads);
        world.ship(version(2, flaw));
        world.run(60);
        assert_eq!(longest_closed(&world), 0, "{flaw:?}");
        world.ship(version(3, Flaw::None));
        with_each_fault(world, 25, |mut world, _, story| settle(&mut world, story));
    }
}

#[test]
fn a_shop_with_a_spare_successor_stays_open_and_runs_no_pod_twice() {
    let mut world = chain(2, Placement::Gathers);
    world.ship(version(2, Flaw::None));
    for tick in 0..30 {
        for node in 0..2 {
            let mut struck = world.clone();
            struck.strike(node, Fault::Cut { ticks: OUTAGE });
            let story = format!("a cut of {node} at tick {tick}");
            settle(&mut struck, &story);
            let closed = struck.shops[0].closed;
            assert!(closed <= SWAP + GRACE_PERIOD + ROUND_TRIP, "{story}: closed for {closed}");
        }
        world.run(1);
    }
}

#[test]
fn a_shop_that_has_finished_gets_its_pod_back_while_another_holds_the_fence() {
    let mut world = chain(2, Placement::Spreads);
    world.ship(version(2, Flaw::None));
    while !world.shops[0].has_run.contains(&2) {
        world.run(1);
    }
    world.strike(1, Fault::Cut { ticks: 200 });
    world.run(40);
    assert!(!world.cluster.fences.is_empty());
    world.cluster.spec.placement = Placement::Stays;
    world.cluster.pods.retain(|_, pod| pod.node != Some(0));
    world.run(40);
    assert!(world.shops[0].device.running().any(|(.., sells)| sells));
    settle(&mut world, "a lost pod");
}
