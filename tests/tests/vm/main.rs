//! The shop on a machine of its own, and the verdict on a reboot as a property. It needs root: `cargo test --test vm`.

mod boots;
mod joining;
mod sealing;
mod shop;
mod upgrades;
mod verdict;

use std::time::Duration;

use holdfast_tests::node::in_private_network;
use holdfast_tests::node::vm::{self, Boot, Cable, Clock};
use holdfast_tests::process::optimized_agent;
use holdfast_tests::released;

use self::shop::{Shop, report};

const POWER_CUTS: usize = 20;

/// A machine takes all of a small host.
static HOST: parking_lot::Mutex<()> = parking_lot::Mutex::new(());

fn in_shop(boot: Boot, work: impl AsyncFnOnce(&mut Shop) + Send) {
    let _turn = HOST.lock();
    vm::debian();
    optimized_agent();
    released::LAST.program("holdfast-edge");
    in_private_network(async |network| Shop::start(network, boot).await.explaining_failure(work).await);
}

#[test]
fn a_device_as_it_comes_joins_and_sells_after_any_boot() {
    in_shop(Boot { kernel_options: "cgroup_disable=memory", ..Boot::default() }, async |shop| {
        shop.install(shop::PACKAGE).await;
        joining::is_refused_with_remedies(shop).await;
        let before = joining::state(shop).await;
        joining::needs_no_edit_by_hand(shop).await;
        boots::asks_no_name_server_for_its_own_name(shop).await;
        boots::with_the_cable_out_and_the_router_late(shop).await;
        boots::with_a_new_address(shop).await;
        boots::an_evicted_pod_starts_again(shop).await;
        boots::with_a_full_disk(shop).await;
        boots::its_node_is_deleted(shop).await;
        joining::is_undone_by_reset(shop, &before).await;
    });
}

#[test]
fn a_device_of_the_last_release_is_upgraded_and_outlasts_power_cuts() {
    let seed = std::env::var("HOLDFAST_SEED").map_or(1, |seed| seed.parse().unwrap());
    in_shop(Boot::default(), async |shop| {
        joining::is_upgraded_by_the_package(shop).await;
        shop.go_offline();
        shop.fill_disk(95).await;
        let mut random = fastrand::Rng::with_seed(seed);
        // A round that cuts the power twice has its second cut in the middle of a boot.
        let mut cuts = 0;
        while cuts < POWER_CUTS {
            let cable = random.choice([Cable::In, Cable::Out]).unwrap();
            let boot = Boot { cable, clock: random.choice([Clock::Right, Clock::In1970]).unwrap(), ..Boot::default() };
            tokio::time::sleep(Duration::from_millis(random.u64(..10_000))).await;
            let is_interrupted = random.bool();
            if is_interrupted {
                shop.vm.power_on(boot).await;
                tokio::time::sleep(shop.last_opening.mul_f64(random.f64())).await;
            }
            cuts += 1 + usize::from(is_interrupted);
            shop.boot(boot).await;
            report(&format!("After power cut {cuts}, with {boot:?}"), shop.last_opening);
        }
        shop.go_online().await;
    });
}

#[test]
fn no_release_from_the_cloud_closes_the_shop() {
    in_shop(Boot::default(), async |shop| {
        let publisher = upgrades::join(shop).await;
        upgrades::a_good_release_is_kept(shop, &publisher).await;
        upgrades::bad_releases_are_refused_or_rolled_back(shop, &publisher).await;
        upgrades::the_disk_fills_during_a_trial(shop, &publisher).await;
    });
}

#[test]
fn no_release_from_the_cloud_is_lost_to_a_power_cut() {
    in_shop(sealing::usual_boot(), async |shop| {
        let publisher = upgrades::come_from_the_last_release(shop).await;
        upgrades::the_power_fails_at_each_step(shop, &publisher).await;
        upgrades::a_release_brings_a_kubelet(shop, &publisher).await;
    });
}

#[test]
fn a_copy_of_a_sealed_disk_gives_nothing_away() {
    in_shop(sealing::usual_boot(), async |shop| {
        let mut planted = sealing::a_device_from_before_is_migrated(shop).await;
        sealing::it_boots_offline_whatever_has_changed(shop, &mut planted).await;
        sealing::without_its_tpm_it_needs_only_an_approval(shop, &planted).await;
        sealing::it_can_join_anew(shop, &mut planted).await;
    });
}

#[test]
fn a_yes_is_always_followed_by_a_boot_that_works() {
    let _turn = HOST.lock();
    in_private_network(verdict::holds_for_generated_pods_and_faults);
}
