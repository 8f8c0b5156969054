//! Each shop is shown its own endpoints.

use holdfast_tests::api::name;
use holdfast_tests::cloud::kubeconfig;
use holdfast_tests::process::{program, run};
use holdfast_tests::shim::Shim;
use holdfast_tests::until;
use serde_json::json;

use super::{Bench, DEFAULT, EDGE_NODES, SLICES};

impl Bench {
    async fn fleet_token(&self, flags: &str) -> String {
        let cluster = &self.world.cluster;
        let mut create = cluster.command(program("holdfast-cloud"));
        create.env("KUBECONFIG", kubeconfig(cluster, &self.world.admin.base).await);
        create.args(format!("token create --namespace holdfast --uses 1 --kubelet {flags}").split(' '));
        run(create).await.success().trim().into()
    }
}

#[tokio::test]
async fn traffic_stays_in_the_site_and_another_shop_costs_nothing() {
    let bench = Bench::start(&[]).await;
    let (mut a, b) = (bench.shop("a", &[]).await, bench.shop("b", &[]).await);
    bench.service("db", json!({})).await;
    bench.service("cache", json!({ "spec": { "clusterIP": "None" } })).await;
    for (node, address) in [("a", "10.0.1.1"), ("b", "10.0.2.1"), ("cloud", "10.0.9.1")] {
        bench.pod("db", node, address).await;
    }
    bench.pod("cache", "b", "10.0.2.2").await;
    a.until_led_to("db", &["a"]).await;
    b.until_led_to("db", &["b"]).await;
    b.until_led_to("cache", &["b"]).await;
    a.edge.api.get(SLICES).await.ok();
    assert_eq!(a.routes("cache").await, []);
    let status = a.edge.status_text().await;
    assert!(status.contains("default/cache: refuses connections, since its pods are all in other sites"), "{status}");
    assert!(!b.edge.status_text().await.contains("other sites"));

    // The slice that changes has the endpoints of both.
    let (before, mut watch) =
        (a.edge.link.bytes(), a.edge.api.watch(&format!("{SLICES}?watch=1&resourceVersion=0")).await);
    watch.reach(&a.edge.api.items(&format!("{SLICES}?resourceVersion=0")).await).await;
    for is_ready in [false, true].repeat(10) {
        bench.set_ready("db", "b", is_ready).await;
        bench.set_ready("cache", "b", is_ready).await;
    }
    b.until_led_to("db", &["b"]).await;
    // Forty changes would take 4,000 bytes. The agent may still be asking for its own permits.
    assert!(a.edge.link.bytes() - before < 1500, "{}", a.edge.link.bytes() - before);
    bench.set_ready("db", "a", false).await;
    let event = watch.next().await.unwrap();
    assert!(event.to_string().contains("10.0.9.1") && !event.to_string().contains("10.0.2."), "{event}");
    a.until_led_to("db", &["cloud"]).await;

    a.edge.restart_offline().await;
    a.report("db", true).await;
    a.until_led_to("db", &["a"]).await;
    a.edge.reconnect().await;

    // A device that is revoked does not turn into a part of the cloud.
    bench.world.admin.delete(&format!("{EDGE_NODES}/b")).await.ok();
    until("it is gone", async || !b.edge.is_online().await).await;
    bench.set_ready("cache", "b", false).await;
    bench.set_ready("cache", "b", true).await;
    assert!(!a.edge.api.get(SLICES).await.text().contains("10.0.2."));
}

#[tokio::test]
async fn a_full_disk_brings_no_endpoints_of_other_sites() {
    let bench = Bench::start(&[]).await;
    let (mut a, _b) = (bench.shop("a", &[]).await, bench.shop("b", &[]).await);
    let shim = Shim::install(&mut a.edge.setup).await;
    a.edge.restart().await;
    bench.service("db", json!({})).await;
    bench.pod("db", "b", "10.0.2.1").await;
    bench.pod("db", "a", "10.0.1.1").await;
    a.until_led_to("db", &["a"]).await;

    shim.set_disk_full(true);
    bench.service("other", json!({})).await;
    until("the store has failed", async || a.edge.status().await["store"]["fault"].is_string()).await;
    let slices = a.edge.api.get(SLICES).await.expect(200);
    assert!(slices.contains("10.0.1.1") && !slices.contains("10.0.2.1"), "{slices}");
}

#[tokio::test]
async fn a_site_comes_from_the_token_and_changes_only_in_the_cluster() {
    let bench = Bench::start(&[]).await;
    let admin = &bench.world.admin;
    let b = bench.shop_with("b", bench.fleet_token("--prefix b --site north").await).await;
    let (a, c) = (bench.shop("a", &["--site", "north"]).await, bench.shop("c", &[]).await);
    bench.service("db", json!({})).await;
    for (node, address) in [("b", "10.0.2.1"), ("c", "10.0.3.1"), ("cloud", "10.0.9.1")] {
        bench.pod("db", node, address).await;
    }
    a.until_led_to("db", &["b"]).await;
    assert!(a.edge.status_text().await.contains("Site:   north, with 2 nodes"));

    let to_north = json!({ "spec": { "site": "north" } });
    c.edge.api.patch(&format!("{EDGE_NODES}/c"), &to_north).await.expect(403);
    c.kubelet.patch(&format!("{EDGE_NODES}/c"), &to_north).await.expect(403);
    c.kubelet
        .patch("/api/v1/nodes/c", &json!({ "metadata": { "labels": { "holdfast.io/site": "north" } } }))
        .await
        .ok();
    // Without its label, a Node would be the cloud's once its device is revoked.
    for path in ["/api/v1/nodes/c", "/api/v1/nodes/c/status"] {
        c.kubelet.patch(path, &json!({ "metadata": { "labels": { "holdfast.io/edge": null } } })).await.expect(403);
    }
    c.until_led_to("db", &["c"]).await;

    // No slice changes from here on.
    admin.patch(&format!("{EDGE_NODES}/c"), &to_north).await.ok();
    for shop in [&a, &b, &c] {
        shop.until_led_to("db", &["b", "c"]).await;
    }
    admin.patch(&format!("{EDGE_NODES}/a"), &json!({ "spec": { "site": null } })).await.ok();
    a.until_led_to("db", &["cloud"]).await;

    let annotate = async |value| {
        let patch = json!({ "metadata": { "annotations": { "holdfast.io/endpoints": value } } });
        admin.patch(&format!("{DEFAULT}/services/db"), &patch).await.ok();
    };
    annotate(Some("all")).await;
    a.until_led_to("db", &["b", "c", "cloud"]).await;
    until("it has the cluster's slices", async || b.edge.api.items(SLICES).await == admin.items(SLICES).await).await;
    annotate(None).await;
    a.until_led_to("db", &["cloud"]).await;
    b.until_led_to("db", &["b", "c"]).await;
}

#[tokio::test]
async fn a_neighbour_comes_before_the_cloud_in_whichever_slice() {
    let bench = Bench::start(&[]).await;
    let (a, _b) = (bench.shop("a", &["--site", "north"]).await, bench.shop("b", &["--site", "north"]).await);
    bench.service("db", json!({})).await;
    for (node, address) in [("cloud", "10.0.9.1"), ("cloud-2", "10.0.9.2"), ("cloud-3", "10.0.9.3")] {
        bench.world.admin.post("/api/v1/nodes", &json!({ "metadata": { "name": node } })).await;
        bench.pod("db", node, address).await;
    }
    a.until_led_to("db", &["cloud", "cloud-2", "cloud-3"]).await;
    bench.pod("db", "b", "10.0.2.1").await;
    a.until_led_to("db", &["b"]).await;
}

#[tokio::test]
async fn a_device_cannot_enter_a_site_by_taking_its_name() {
    let bench = Bench::start(&[]).await;
    let _a = bench.shop("a", &["--site", "north"]).await;
    let mut setup = bench.world.setup("unused").await;
    (setup.name, setup.token) = ("north".into(), Some(bench.fleet_token("--prefix n").await));
    let refusal = run(setup.command(bench.world.cloud.address)).await.stderr;
    assert!(refusal.contains("a site has that name"), "{refusal}");
    bench.world.admin.get(&format!("{EDGE_NODES}/north")).await.expect(404);
}

#[tokio::test]
async fn the_chart_can_give_every_site_all_endpoints() {
    let bench = Bench::start(&["--endpoints=all"]).await;
    let (admin, a, _b) = (&bench.world.admin, bench.shop("a", &[]).await, bench.shop("b", &[]).await);
    bench.service("db", json!({})).await;
    for (node, address) in [("a", "10.0.1.1"), ("b", "10.0.2.1"), ("cloud", "10.0.9.1")] {
        bench.pod("db", node, address).await;
    }
    until("it has the cluster's slices", async || a.edge.api.items(SLICES).await == admin.items(SLICES).await).await;

    bench.world.cluster.install(&json!({ "endpoints": "all" })).await;
    let hub = admin.items("/apis/apps/v1/namespaces/holdfast/deployments").await.remove(0);
    let variable = json!({ "name": "HOLDFAST_ENDPOINTS", "value": "all" });
    assert!(
        hub["spec"]["template"]["spec"]["containers"][0]["env"].as_array().unwrap().contains(&variable),
        "{}",
        name(&hub)
    );
}
