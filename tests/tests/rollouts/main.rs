//! Simulates releases: the real rules of the hub and the agent, a model of the three controllers and of the kubelet, and
//! a fault at every tick. `HOLDFAST_SEEDS` gives the number of random stories, and `HOLDFAST_SEED` prints one.

mod cluster;
mod device;
mod nominations;
mod races;
mod spread;
mod world;

use holdfast_tests::workloads::Shape;

use self::cluster::{Flaw, Placement, Spec, Version};
use self::device::{START, STOP};
use self::world::{Fault, RESTART, World};

/// The kubelet and the agent each take a tick to see what the other has done.
const SWAP: u32 = STOP + START + 2;
/// Any release is over by then, once the link is up.
const SETTLING: u32 = 400;
const OUTAGE: u32 = 30;
const FAULTS: [Fault; 7] = [
    Fault::Cut { ticks: 2 },
    Fault::Cut { ticks: OUTAGE },
    Fault::KillAgent { then_offline: 0 },
    Fault::KillAgent { then_offline: OUTAGE },
    Fault::PowerCut { then_offline: 0 },
    Fault::PowerCut { then_offline: OUTAGE },
    Fault::KillHub,
];

fn version(number: u32, flaw: Flaw) -> Version {
    Version { number, flaw }
}

/// Each shape in one shop, and those that can be with two replicas too.
fn specs() -> Vec<Spec> {
    let one = |shape| Spec {
        shape,
        nodes: 1,
        replicas: 1,
        placement: Placement::Selected,
        stops_first: false,
        falls_back: false,
    };
    let mut all = Vec::from(Shape::ALL.map(one));
    all.push(Spec { stops_first: true, ..one(Shape::Rolling) });
    let two: Vec<_> =
        all.iter().filter(|it| it.shape.kind() != "DaemonSet").map(|&it| Spec { replicas: 2, ..it }).collect();
    [all, two].concat()
}

/// The ticks for which a fault itself may close a shop.
fn cost(fault: Fault) -> u32 {
    match fault {
        Fault::Cut { .. } | Fault::KillHub => 0,
        Fault::KillAgent { .. } => RESTART,
        Fault::PowerCut { .. } => RESTART + START + 1,
    }
}

fn settle(world: &mut World, story: &str) {
    for _ in 0..SETTLING {
        world.run(1);
        if world.has_settled() {
            return;
        }
    }
    let updates: Vec<_> = world.shops.iter().map(|shop| &shop.device.state).collect();
    panic!("{story}: it has not settled\n{:#?}\n{updates:#?}", world.cluster.pods);
}

fn settle_in_one_swap(world: &mut World, fault: Fault, story: &str) {
    settle(world, story);
    assert!(world.shops[0].closed <= SWAP + cost(fault), "{story}: closed for {}", world.shops[0].closed);
}

/// Gives `check` the world just after each fault, at each of the next `ticks`.
fn with_each_fault(mut world: World, ticks: u32, mut check: impl FnMut(World, Fault, &str)) {
    for tick in 0..ticks {
        for fault in FAULTS {
            let mut struck = world.clone();
            struck.strike(0, fault);
            check(struck, fault, &format!("{:?} with {fault:?} at tick {tick}", world.cluster.spec));
        }
        world.run(1);
    }
}

#[test]
fn a_fault_at_any_tick_closes_the_shop_for_one_swap_at_most() {
    for spec in specs() {
        let mut world = World::new(spec);
        world.ship(version(2, Flaw::None));
        with_each_fault(world, 40, |mut world, fault, story| settle_in_one_swap(&mut world, fault, story));
    }
}

#[test]
fn an_evicted_pod_neither_blocks_a_release_nor_ends_a_hold() {
    for spec in specs().into_iter().filter(|it| it.shape.kind() == "Deployment") {
        let mut world = World::new(spec);
        world.shops[0].device.evicted = world.cluster.pods.values().next().cloned();
        world.shops[0].device.is_on_hold = true;
        world.ship(version(2, Flaw::None));
        world.run(60);
        assert_eq!(world.shops[0].has_run, [1].into(), "{spec:?}");
        world.shops[0].device.is_on_hold = false;
        settle(&mut world, &format!("{spec:?}"));
    }
}

#[test]
fn without_the_rules_an_outage_closes_the_shop() {
    let mut world = World::new(specs()[0]);
    world.shops[0].device.is_hub_unaware = true;
    world.ship(version(2, Flaw::None));
    world.run(6);
    world.strike(0, Fault::Cut { ticks: OUTAGE });
    settle(&mut world, "without the rules");
    assert!(world.shops[0].closed > OUTAGE);
}

#[test]
fn a_shop_that_has_missed_releases_goes_straight_to_the_newest() {
    for spec in specs() {
        let mut world = World::new(spec);
        world.strike(0, Fault::Cut { ticks: 40 });
        for number in 2..=4 {
            world.run(10);
            world.ship(version(number, Flaw::None));
        }
        world.run(10);
        with_each_fault(world, 25, |mut world, fault, story| {
            settle_in_one_swap(&mut world, fault, story);
            assert_eq!(world.shops[0].has_run, [1, 4].into(), "{story}");
        });
    }
}

#[test]
fn a_fix_for_a_version_that_an_offline_shop_has_half_taken_goes_straight_to_the_fix() {
    let surges = |it: &Spec| [Shape::Rolling, Shape::Surge].contains(&it.shape) && !it.stops_first;
    for (spec, flaw) in specs().into_iter().filter(surges).flat_map(|it| [(it, Flaw::NeverReady), (it, Flaw::None)]) {
        let mut world = World::new(spec);
        world.ship(version(2, flaw));
        world.run(if flaw == Flaw::None { 4 } else { 20 });
        world.strike(0, Fault::Cut { ticks: 30 });
        world.run(15);
        world.ship(version(3, Flaw::None));
        world.run(15);
        with_each_fault(world, 25, |mut world, fault, story| {
            settle_in_one_swap(&mut world, fault, story);
            assert_eq!(world.shops[0].has_run.contains(&2), flaw == Flaw::NeverReady, "{story}");
        });
    }
}

#[test]
fn a_version_that_cannot_start_never_closes_the_shop_and_can_be_undone() {
    for (spec, flaw) in specs().into_iter().flat_map(|spec| [(spec, Flaw::NoImage), (spec, Flaw::NoSecret)]) {
        let mut world = World::new(spec);
        world.ship(version(2, flaw));
        world.run(30);
        assert_eq!(world.shops[0].closed, 0, "{spec:?} with {flaw:?}");
        world.ship(version(1, Flaw::None));
        with_each_fault(world, 15, |mut world, fault, story| settle_in_one_swap(&mut world, fault, story));
    }
}

#[test]
fn a_version_that_is_not_ready_gives_way_without_a_link() {
    for spec in specs() {
        let mut world = World::new(Spec { falls_back: true, ..spec });
        world.ship(version(2, Flaw::NeverReady));
        with_each_fault(world, 40, |mut world, fault, story| {
            world.run(2 * OUTAGE + 30);
            // A restart of the agent starts the time to fall back again.
            assert!(
                world.shops[0].closed <= 2 * (SWAP + 10) + cost(fault),
                "{story}: closed for {}",
                world.shops[0].closed
            );
            world.ship(version(3, Flaw::None));
            settle(&mut world, story);
        });
    }
}

#[test]
fn a_hold_keeps_a_pod_that_sells_but_not_one_that_has_long_been_down() {
    let mut world = World::new(specs()[0]);
    world.shops[0].device.is_on_hold = true;
    world.ship(version(2, Flaw::NeverReady));
    world.run(200);
    world.strike(0, Fault::PowerCut { then_offline: 0 });
    world.run(20);
    assert_eq!(world.shops[0].has_run, [1].into());

    world.shops[0].device.is_on_hold = false;
    world.run(200);
    world.shops[0].device.is_on_hold = true;
    world.ship(version(1, Flaw::None));
    world.run(20);
    assert!(world.has_settled());
}

#[test]
fn a_pod_that_may_move_never_runs_twice() {
    for spec in specs().into_iter().filter(|it| it.shape.kind() != "DaemonSet") {
        let mut world = World::new(Spec { nodes: 2, placement: Placement::Moves, ..spec });
        world.ship(version(2, Flaw::None));
        with_each_fault(world, 30, |mut world, _, story| settle(&mut world, story));
    }
}

#[test]
fn a_pod_that_may_move_but_stays_closes_the_shop_for_one_swap_at_most() {
    for spec in specs().into_iter().filter(|it| it.shape.kind() != "DaemonSet" && it.replicas == 1) {
        let mut world = World::new(Spec { nodes: 2, placement: Placement::Stays, ..spec });
        world.ship(version(2, Flaw::None));
        with_each_fault(world, 30, |mut world, fault, story| {
            settle(&mut world, story);
            let has_stayed = world.shops[1].has_run.is_empty();
            assert!(!has_stayed || world.shops[0].closed <= SWAP + cost(fault), "{story}: {}", world.shops[0].closed);
        });
    }
}

#[test]
fn a_pod_that_the_scheduler_would_move_stays_and_goes_on_selling_while_its_secret_is_missing() {
    for spec in specs().into_iter().filter(|it| [Shape::StatefulSet, Shape::Recreate].contains(&it.shape)) {
        let mut world = World::new(Spec { nodes: 2, placement: Placement::Drifts, ..spec });
        world.ship(version(2, Flaw::NoSecret));
        with_each_fault(world, 30, |mut world, fault, story| {
            world.run(2 * OUTAGE);
            world.ship(version(3, Flaw::None));
            settle_in_one_swap(&mut world, fault, story);
            assert_eq!(world.shops[1].has_run, [].into(), "{story}");
        });
    }
}

#[test]
fn a_workload_that_is_moved_while_its_successor_has_no_room_never_runs_twice() {
    for spec in specs().into_iter().filter(|it| [Shape::StatefulSet, Shape::Recreate].contains(&it.shape)) {
        let mut world = World::new(Spec { nodes: 2, ..spec });
        world.ship(version(2, Flaw::NoRoom));
        world.run(20);
        assert_eq!(world.shops[0].closed, 0, "{spec:?}");
        with_each_fault(world, 3, |mut world, _, story| {
            world.cluster.selected = 1;
            world.ship(version(3, Flaw::None));
            // A person does so, since a StatefulSet's controller waits for a pod that has no node.
            world.cluster.pods.retain(|_, pod| pod.node.is_some());
            settle(&mut world, story);
        });
    }
}

#[test]
fn offline_shops_hold_up_no_other_and_a_broken_version_stops_at_the_first() {
    for spec in specs().into_iter().filter(|it| it.shape.kind() == "DaemonSet") {
        let mut world = World::new(Spec { nodes: 6, ..spec });
        (0..2).for_each(|node| world.strike(node, Fault::Cut { ticks: 150 }));
        world.run(10);
        world.ship(version(2, Flaw::None));
        world.run(100);
        assert!(world.shops[2..].iter().all(|shop| shop.has_run.contains(&2)), "{spec:?}");
        world.ship(version(3, Flaw::NeverReady));
        world.run(100);
        assert_eq!(world.shops.iter().filter(|shop| shop.has_run.contains(&3)).count(), 1, "{spec:?}");
        world.ship(version(2, Flaw::None));
        settle(&mut world, &format!("{spec:?}"));
        assert!(world.most_closed <= 1, "{spec:?}");
    }
}

/// Releases, undos and faults at random, with feeds and verdicts that overtake each other.
fn tell_story(seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let spec = random.choice(specs()).unwrap();
    let placement = random
        .choice([Placement::Selected, Placement::Selected, Placement::Stays, Placement::Drifts, Placement::Moves])
        .unwrap();
    let may_move = placement != Placement::Selected;
    let spec = Spec { nodes: random.usize(1..=3), placement, falls_back: random.bool(), ..spec };
    let (mut world, story) = (World::new(spec), format!("seed {seed}, {spec:?}"));
    world.random = Some(random.fork());
    let versions = [Flaw::None, Flaw::None, Flaw::NoImage, Flaw::NoSecret]
        .into_iter()
        .zip(1..)
        .map(|(flaw, number)| version(number, flaw));
    // Kubernetes itself cannot undo a StatefulSet whose pod has been shown to a kubelet and cannot start.
    let can_undo = !(may_move && spec.nodes > 1 && spec.shape == Shape::StatefulSet);
    let versions: Vec<_> = versions.filter(|it| can_undo || it.flaw == Flaw::None).collect();
    let mut allowed = vec![0; spec.nodes];
    for _ in 0..12 {
        if random.bool() {
            world.ship(random.choice(versions.clone()).unwrap());
            allowed.iter_mut().for_each(|ticks| *ticks += SWAP + 2);
        } else {
            let (node, fault) = (random.usize(..spec.nodes), random.choice(FAULTS).unwrap());
            world.strike(node, fault);
            allowed[node] += cost(fault);
        }
        world.run(random.u32(..15));
    }
    world.ship(version(9, Flaw::None));
    settle(&mut world, &story);
    let stays = |node| spec.shape.kind() == "DaemonSet" || spec.nodes == 1 || (node == 0 && !may_move);
    for node in (0..spec.nodes).filter(|&node| stays(node)) {
        let closed = world.shops[node].closed;
        assert!(
            closed <= allowed[node] + SWAP,
            "{story}: {node} was closed for {closed}, over {}",
            allowed[node] + SWAP
        );
    }
}

#[test]
fn any_story_keeps_the_promises() {
    let variable = |name| std::env::var(name).ok().map(|number| number.parse().unwrap());
    for seed in variable("HOLDFAST_SEED").map_or(0..variable("HOLDFAST_SEEDS").unwrap_or(400), |seed| seed..seed + 1) {
        assert!(std::panic::catch_unwind(|| tell_story(seed)).is_ok(), "seed {seed} has failed");
    }
}
