//! What any release has stored still opens, and the programs of the last one work with today's.

use std::path::Path;

use holdfast_tests::api::version;
use holdfast_tests::cloud::{Cloud, join_token_from};
use holdfast_tests::cluster::Cluster;
use holdfast_tests::edge::{Edge, Setup};
use holdfast_tests::objects::{CONFIGMAPS, configmap, labels, rule};
use holdfast_tests::process::program;
use holdfast_tests::relay::Relay;
use holdfast_tests::released::{FIRST, LAST, Release};
use holdfast_tests::world::usual_access;
use holdfast_tests::{World, until};
use serde_json::json;

const CA: &str = "/api/v1/namespaces/holdfast/secrets/holdfast-ca";
const EDGE_NODE: &str = "/apis/holdfast.io/v1alpha1/edgenodes/a";

async fn start_cloud(cluster: &Cluster, program: &Path) -> Cloud {
    let mut cloud = Cloud::spawn_as(cluster.command(program), cluster, &cluster.admin.base, &[]).await;
    cloud.ready().await;
    cloud
}

/// The released chart and cloud.
pub async fn released_world(release: Release) -> World {
    let cloud = release.program("holdfast-cloud");
    let cluster = Cluster::start().await;
    cluster.install_chart(&release.chart(), &usual_access()).await;
    World { admin: cluster.admin.clone(), cloud: start_cloud(&cluster, &cloud).await, cluster }
}

/// With a token that the released cloud has made.
pub async fn released_setup(release: Release, world: &World, name: &str) -> Setup {
    let token = join_token_from(&release.program("holdfast-cloud"), &world.cluster, name, &[]).await;
    Setup { program: release.program("holdfast-edge"), ..Setup::new(name, &token, world.cluster.path(name)) }
}

#[tokio::test]
async fn what_the_first_release_stored_opens_after_an_upgrade_offline_too() {
    upgrade_from(FIRST).await;
}

#[tokio::test]
async fn what_the_last_release_stored_opens_after_an_upgrade_offline_too() {
    upgrade_from(LAST).await;
}

async fn upgrade_from(release: Release) {
    let mut world = released_world(release).await;
    world.create(&["one", "two"]).await;
    // The hub must be able to list this one too.
    let bare = json!({ "apiVersion": "holdfast.io/v1alpha1", "kind": "EdgeNode", "metadata": { "name": "no-spec" } });
    world.admin.post("/apis/holdfast.io/v1alpha1/edgenodes", &bare).await.ok();
    let account = json!({ "metadata": { "name": "reader" } });
    world.admin.post("/api/v1/namespaces/default/serviceaccounts", &account).await.ok();
    world.cluster.grant("reader", "system:serviceaccount:default:reader", &[rule("", "configmaps", "list")]).await;
    let tls = holdfast_tests::process::free_address().to_string();
    let mut edge = world.connect(released_setup(release, &world, "a").await.with_flags(&["--tls-listen", &tls])).await;
    let unused = Setup { program: program("holdfast-edge"), ..released_setup(release, &world, "b").await };
    let reader = edge.api.with_token(&world.cluster.token("default", "reader").await);
    let from = version(&edge.api.get(CONFIGMAPS).await.ok());
    world.admin.patch(&format!("{CONFIGMAPS}/one"), &labels(json!({ "a": "1" }))).await.ok();
    let list = reader.get(CONFIGMAPS).await.ok();
    let (groups, openapi) = (edge.api.get("/apis").await.ok(), edge.api.get("/openapi/v3").await.ok());
    let (ca, spec) = (world.admin.get(CA).await.ok(), world.admin.get(EDGE_NODE).await.ok()["spec"].take());
    let keys = |edge: &Edge| {
        ["edge.key", "ca.crt", "local-ca.key", "kubelet.pem"]
            .map(|name| std::fs::read(edge.setup.data.join(name)).unwrap())
    };
    let keys_before = keys(&edge);

    (edge.setup.program, edge.setup.token) = (program("holdfast-edge"), None);
    edge.restart_offline().await;
    for api in [&edge.api, &reader] {
        assert_eq!(api.get(CONFIGMAPS).await.ok(), list);
    }
    assert_eq!((edge.api.get("/apis").await.ok(), edge.api.get("/openapi/v3").await.ok()), (groups, openapi));
    let mut watch = edge.api.watch(&format!("{CONFIGMAPS}?watch=1&resourceVersion={from}")).await;
    assert_eq!(watch.next_line().await, "MODIFIED one");
    assert!(keys(&edge) == keys_before);

    world.cluster.install(&usual_access()).await;
    world.cloud = start_cloud(&world.cluster, &program("holdfast-cloud")).await;
    world.create(&["three"]).await;
    edge.link.retarget(world.cloud.address);
    edge.reconnect().await;
    assert_eq!(watch.next_line().await, "ADDED three", "the upgrade ends no watch");
    assert!(reader.get(CONFIGMAPS).await.is_fresh());
    assert!(world.connect(unused).await.api.get(CONFIGMAPS).await.is_fresh());
    assert_eq!((world.admin.get(CA).await.ok(), world.admin.get(EDGE_NODE).await.ok()["spec"].take()), (ca, spec));
}

#[tokio::test]
async fn the_released_edge_works_with_todays_cloud() {
    LAST.program("holdfast-edge");
    let world = World::start().await;
    let setup = Setup { program: LAST.program("holdfast-edge"), ..world.setup("a").await };
    exercise(&world, world.connect(setup).await).await;
}

#[tokio::test]
async fn todays_edge_works_with_the_released_cloud() {
    let world = released_world(LAST).await;
    let setup = Setup { program: program("holdfast-edge"), ..released_setup(LAST, &world, "a").await };
    exercise(&world, world.connect(setup).await).await;
}

#[tokio::test]
async fn an_edge_of_the_first_release_is_told_to_upgrade() {
    let old = FIRST.program("holdfast-edge");
    let world = World::start().await;
    let mut edge = Setup { program: old, ..world.setup("a").await }.start(Relay::to(world.cloud.address).await).await;
    let described = async || world.cluster.run("kubectl", &["describe", "edgenode", "a"]).await.success();
    until("its EdgeNode says so", async || described().await.contains("too old for the hub: upgrade it")).await;

    edge.setup.program = program("holdfast-edge");
    edge.restart().await;
    edge.online().await;
}

#[tokio::test]
async fn a_hub_of_the_first_release_is_named_as_too_old() {
    let world = released_world(FIRST).await;
    let setup = Setup { program: program("holdfast-edge"), ..released_setup(FIRST, &world, "a").await };
    let edge = setup.start(Relay::to(world.cloud.address).await).await;
    let reason = async || edge.status().await["link"]["reason"].to_string();
    until("the edge says so", async || reason().await.contains("the hub is too old for this edge")).await;
}

/// Has each kind of frame cross the link.
async fn exercise(world: &World, mut edge: Edge) {
    world.create_bulky(2, 100_000).await;
    let mut watch = edge.api.watch(&format!("{CONFIGMAPS}?watch=1")).await;
    edge.api.post(CONFIGMAPS, &configmap("written", json!({}))).await.ok();
    let mut large = configmap("large", json!({}));
    large["data"]["of"] = holdfast_tests::objects::random_hex(&mut fastrand::Rng::with_seed(2), 100_000).into();
    edge.api.post(CONFIGMAPS, &large).await.ok();
    world.admin.patch(&format!("{CONFIGMAPS}/bulky-0"), &labels(json!({ "a": "1" }))).await.ok();
    assert!(edge.api.get(&format!("{CONFIGMAPS}/written")).await.is_fresh());
    assert_eq!(edge.api.items(CONFIGMAPS).await, world.admin.items(CONFIGMAPS).await);
    edge.api.get("/api/v1/secrets").await.expect(403);

    edge.cut().await;
    world.admin.delete(&format!("{CONFIGMAPS}/bulky-1")).await.ok();
    world.create(&["missed"]).await;
    edge.reconnect().await;
    let items = world.admin.items(CONFIGMAPS).await;
    watch.reach(&items).await;
    edge.restart_offline().await;
    assert_eq!(edge.api.items(CONFIGMAPS).await, items);

    edge.reconnect().await;
    world.admin.delete(EDGE_NODE).await.ok();
    until("it is revoked", async || edge.api.get(CONFIGMAPS).await.text().contains("revoked")).await;
}
