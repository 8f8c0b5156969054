//! Who checks permits again, and what that costs on the link.

use holdfast_tests::cluster::Cluster;
use holdfast_tests::edge::{Edge, PERMITS, Setup};
use holdfast_tests::gate::Gate;
use holdfast_tests::objects::rule;
use holdfast_tests::process::program;
use holdfast_tests::released::LAST;
use holdfast_tests::shim::Shim;
use holdfast_tests::world::access;
use holdfast_tests::{World, until};
use serde_json::json;

use super::{GROUP, LOCK, setup};
use crate::compatibility::{released_setup, released_world};

const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";
const CALLERS: usize = 10;
const VERBS: usize = 8;

/// Makes an account that may do anything with leases, and has the edge learn of that. Gives its token.
async fn introduce(world: &World, edge: &Edge, name: &str) -> String {
    let token = world.cluster.account(name, &[rule(GROUP, "leases", "*")]).await;
    until("it is allowed", async || edge.api.with_token(&token).get(LOCK).await.code == 404).await;
    let has_all = |permits: String| permits.lines().filter(|it| it.contains(name)).count() == VERBS;
    until("the edge has its permits", async || edge.ledger(PERMITS).is_some_and(has_all)).await;
    token
}

/// Waits for so many more reviews.
async fn await_reviews(gate: &Gate, count: usize) {
    let reviews = || gate.count("selfsubjectaccessreviews");
    let due = reviews() + count;
    until("the permits are checked", async || reviews() >= due).await;
}

#[tokio::test]
async fn permits_that_hold_cost_nothing_at_a_recheck_and_their_tokens_at_a_reconnect() {
    let (world, gate) = World::gated_on(Cluster::start().await, &access(&[]), &["--recheck-interval=2s"]).await;
    let edge = world.connect(setup(&world, "default/lock").await).await;
    let mut bytes_of_tokens = 0;
    for number in 0..CALLERS {
        bytes_of_tokens += introduce(&world, &edge, &format!("till-{number}")).await.len() as u64;
    }
    let check_all = async |times: usize| await_reviews(&gate, times * CALLERS * VERBS).await;
    check_all(2).await;

    let before = edge.link.bytes();
    check_all(3).await;
    let of_rechecks = edge.link.bytes() - before;
    edge.cut().await;
    let before = edge.link.bytes();
    edge.reconnect().await;
    check_all(1).await;
    let of_reconnect = edge.link.bytes() - before;
    eprintln!("three rechecks: {of_rechecks} B; a reconnect: {of_reconnect} B; the tokens: {bytes_of_tokens} B");
    assert!(of_rechecks < 5000 && of_reconnect < bytes_of_tokens + 5000);

    world.cluster.withdraw("till-3").await;
    edge.wait_until_gone(PERMITS, "till-3").await;
}

#[tokio::test]
async fn one_verb_that_is_withdrawn_on_a_full_disk_does_not_return_with_a_restart() {
    let (world, gate) = World::gated_on(Cluster::start().await, &access(&[]), &["--recheck-interval=1s"]).await;
    let mut setup = setup(&world, "default/lock").await;
    let shim = Shim::install(&mut setup).await;
    let mut edge = world.connect(setup).await;
    let token = introduce(&world, &edge, "till").await;
    await_reviews(&gate, 8 * VERBS).await;
    shim.set_disk_full(true);
    let rules = [rule(GROUP, "leases", "get list watch create update patch deletecollection")];
    world.admin.patch(&format!("{RBAC}/clusterroles/till"), &json!({ "rules": rules })).await.ok();
    until("the edge refuses it", async || edge.api.with_token(&token).delete(LOCK).await.code == 403).await;
    edge.cut().await;
    until("no file allows it", async || !edge.ledger(PERMITS).is_some_and(|it| it.contains("till"))).await;
    edge.restart_offline().await;
    edge.api.with_token(&token).delete(LOCK).await.expect(503);
}

#[tokio::test]
async fn a_caller_that_may_no_longer_be_reviewed_loses_its_permits() {
    let (world, gate) = World::gated_on(Cluster::start().await, &access(&[]), &["--recheck-interval=1s"]).await;
    let edge = world.connect(setup(&world, "default/lock").await).await;
    introduce(&world, &edge, "till").await;
    await_reviews(&gate, 8 * VERBS).await;
    world.admin.delete(&format!("{RBAC}/clusterrolebindings/system:basic-user")).await.ok();
    edge.wait_until_gone(PERMITS, "till").await;
}

#[tokio::test]
async fn with_the_last_releases_hub_the_edge_checks_its_permits_itself() {
    let world = released_world(LAST).await;
    let setup = Setup { program: program("holdfast-edge"), ..released_setup(LAST, &world, "a").await };
    let edge = world.connect(setup.with_flags(&["--local-lease", "default/lock"])).await;
    let token = introduce(&world, &edge, "leaver").await;
    edge.cut().await;
    world.cluster.withdraw("leaver").await;
    let in_cluster = world.admin.with_token(&token);
    until("the cluster refuses it", async || in_cluster.get(LOCK).await.code == 403).await;
    edge.reconnect().await;
    edge.wait_until_gone(PERMITS, "leaver").await;
}
