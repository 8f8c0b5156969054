//! An edge replaces its key when its `EdgeNode` asks for that, and keeps its membership and its store whatever happens.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use holdfast_tests::cloud;
use holdfast_tests::edge::{Edge, Setup};
use holdfast_tests::gate::Action;
use holdfast_tests::objects::CONFIGMAPS;
use holdfast_tests::process::run;
use holdfast_tests::relay::Mode;
use holdfast_tests::released::LAST;
use holdfast_tests::shim::Shim;
use holdfast_tests::{World, blocks_in, until};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

const EDGE_NODE: &str = "/apis/holdfast.io/v1alpha1/edgenodes/shop-17";

async fn key(world: &World) -> Value {
    world.admin.get(EDGE_NODE).await.ok()["spec"]["key"].take()
}

/// As the guide has it. Gives the key that is to go.
async fn ask(world: &World) -> Value {
    let (old, line) = (key(world).await, blocks_in("guides/keys.md", "sh").remove(3));
    cloud::patch_as_in_manual(&world.cluster, &line).await;
    old
}

async fn until_replaced(world: &World, edge: &Edge, old: &Value) {
    until("the EdgeNode has another key", async || key(world).await["sha256"] != old["sha256"]).await;
    let mut new = key(world).await;
    new["sha256"] = old["sha256"].clone();
    assert_eq!(new, *old);
    until("the edge has none that waits", async || !key_file(edge).contains("NEXT")).await;
    edge.online().await;
}

fn key_file(edge: &Edge) -> String {
    std::fs::read_to_string(edge.setup.data.join("edge.key")).unwrap()
}

async fn joined(world: &World, setup: Setup) -> Edge {
    world.create(&["one"]).await;
    let mut edge = world.connect(setup).await;
    edge.api.get(CONFIGMAPS).await.ok();
    edge.setup.token = None;
    edge
}

async fn assert_has_its_store(edge: &mut Edge) {
    edge.restart_offline().await;
    assert_eq!(edge.api.items(CONFIGMAPS).await.len(), 1);
    edge.reconnect().await;
}

#[tokio::test]
async fn the_old_key_is_refused_afterwards_and_a_revocation_still_holds() {
    let world = World::start().await;
    let token = cloud::execute(&world.cluster, "token create --prefix shop- --uses 1").await.success();
    let mut edge = joined(&world, Setup::new("shop-17", token.trim(), world.cluster.path("a"))).await;
    let copy = Setup { token: None, ..Setup::new("shop-17", "", world.cluster.path("copy")) };
    std::fs::create_dir(&copy.data).unwrap();
    for name in ["edge.key", "ca.crt"] {
        std::fs::copy(edge.setup.data.join(name), copy.data.join(name)).unwrap();
    }
    for _ in 0..2 {
        until_replaced(&world, &edge, &ask(&world).await).await;
    }
    assert_has_its_store(&mut edge).await;
    let with_old_key = copy.spawn(world.cloud.address);
    until("the old key is refused", async || with_old_key.log().contains("this edge was revoked")).await;

    // The key's file still opens in the last release.
    let today = std::mem::replace(&mut edge.setup.program, LAST.program("holdfast-edge"));
    edge.restart_without_store().await;
    edge.online().await;
    edge.setup.program = today;
    edge.restart().await;

    world.admin.delete(EDGE_NODE).await.ok();
    until("it is revoked", async || !edge.setup.data.join("ca.crt").exists()).await;
    edge.process.kill();
    edge.setup.token = Some(token);
    let with_its_images_token = run(edge.setup.command(world.cloud.address)).await;
    assert!(with_its_images_token.stderr.contains("this device was revoked"), "{}", with_its_images_token.stderr);
}

#[tokio::test]
async fn a_power_cut_at_any_step_loses_nothing() {
    let world = World::start().await;
    let mut setup = world.setup("shop-17").await;
    let shim = Shim::install(&mut setup).await;
    shim.track_syncs();
    let mut edge = joined(&world, setup).await;
    let mut cuts = 0;
    loop {
        shim.cut_power_at(cuts + 1);
        let old = ask(&world).await;
        until("it is done, or the power is off", async || {
            let is_done = key(&world).await["sha256"] != old["sha256"] && !key_file(&edge).contains("NEXT");
            !edge.process.is_running() || (is_done && edge.is_online().await)
        })
        .await;
        if edge.process.is_running() {
            break;
        }
        cuts += 1;
        shim.lose_unsynced(&edge.setup.data);
        edge.restart().await;
        until_replaced(&world, &edge, &old).await;
    }
    assert!(cuts >= 4, "each of two writes has two syncs");
    shim.cut_power_at(0);
    assert_has_its_store(&mut edge).await;
}

#[tokio::test]
async fn a_write_that_is_late_or_whose_reply_is_lost_and_a_restore_lose_nothing() {
    let (world, gate) = World::gated(&[]).await;
    let mut edge = joined(&world, world.setup("shop-17").await).await;
    let is_swap = |request: &http::request::Parts| request.method == "PATCH" && request.uri.path() == EDGE_NODE;
    gate.set(move |request| if is_swap(request) { Action::LoseReply } else { Action::Pass });
    until_replaced(&world, &edge, &ask(&world).await).await;

    // The key changes in the cluster, and the edge does not hear of it.
    let (release, is_held) = (CancellationToken::new(), Arc::new(AtomicBool::new(false)));
    let (released, held) = (release.clone(), is_held.clone());
    gate.set(move |request| {
        held.fetch_or(is_swap(request), Ordering::SeqCst);
        if is_swap(request) { Action::Hold(released.clone()) } else { Action::Pass }
    });
    let old = ask(&world).await;
    until("the hub is writing", async || is_held.swap(false, Ordering::SeqCst)).await;
    let with_next = key_file(&edge);
    edge.restart().await;
    until("the hub is writing again", async || is_held.load(Ordering::SeqCst)).await;
    assert_eq!(key_file(&edge), with_next);
    edge.link.set(Mode::Silent(None));
    release.cancel();
    until("it is written", async || key(&world).await["sha256"] != old["sha256"]).await;
    edge.restart_offline().await;
    edge.link.set(Mode::Up);
    until_replaced(&world, &edge, &old).await;

    let before = key_file(&edge);
    world.admin.patch(EDGE_NODE, &json!({ "spec": { "key": old } })).await.ok();
    until("it has gone back to that key", async || key_file(&edge) != before).await;
    assert_has_its_store(&mut edge).await;
}

#[tokio::test]
async fn a_revoked_edge_returns_with_a_new_key_and_never_by_an_earlier_token() {
    let world = World::start().await;
    let of_image = cloud::execute(&world.cluster, "token create --prefix shop- --uses 1").await.success();
    let mut edge = joined(&world, Setup::new("shop-17", of_image.trim(), world.cluster.path("a"))).await;
    let stolen = key(&world).await;
    let revoke = async |edge: &Edge| {
        world.admin.delete(EDGE_NODE).await.ok();
        until("it knows", async || !edge.setup.data.join("ca.crt").exists()).await;
    };
    revoke(&edge).await;
    edge.setup.token = Some(cloud::join_token(&world.cluster, "shop-17", &[]).await);
    edge.restart().await;
    edge.online().await;
    let new = key(&world).await;
    assert_ne!(new["sha256"], stolen["sha256"]);
    assert!(!key_file(&edge).contains("PREVIOUS"));

    // As if the hub's reply had been lost.
    edge.process.kill();
    std::fs::remove_file(edge.setup.data.join("ca.crt")).unwrap();
    edge.restart().await;
    edge.online().await;
    assert_eq!(key(&world).await, new);

    revoke(&edge).await;
    edge.process.kill();
    edge.setup.token = Some(of_image.trim().into());
    let refused = run(edge.setup.command(world.cloud.address)).await;
    assert!(refused.code == Some(2) && refused.stderr.contains("was revoked"), "{refused:?}");
}
