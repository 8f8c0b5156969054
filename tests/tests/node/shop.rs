//! The shop goes on selling, whatever becomes of its link, its power and its edge.

use std::time::Duration;

use holdfast_proto::api::json::find;
use holdfast_tests::gate::Action;
use holdfast_tests::node::shop::{Delay, Kind, OUTSIDE_ADDRESS, OUTSIDE_NAME, SLICES, Shop, Tally};
use holdfast_tests::until;

const PROMPTLY: Duration = Duration::from_secs(3);
const SERVERS: [&str; 3] = [
    "https://kubernetes.default.svc",
    "https://10.96.0.1",
    "https://$KUBERNETES_PORT_443_TCP_ADDR:$KUBERNETES_PORT_443_TCP_PORT",
];

fn assert_none_lost(what: &str, tally: Tally) {
    println!("{what}: {tally:?}");
    assert_eq!(tally.lost, 0, "{what}: {tally:?}");
}

fn assert_prompt(what: &str, delay: Delay) {
    println!("{what}: {delay:?}");
    assert!(delay.is_some_and(|delay| delay < PROMPTLY), "{what}: {delay:?}");
}

async fn readers_get_the_clusters_slices(shop: &Shop) {
    let path = format!("{SLICES}?labelSelector=kubernetes.io/service-name!=kubernetes");
    until("the edge gives the cluster's slices", async || {
        let ours = shop.device.run(&format!("busybox wget -q -O- 'http://127.0.0.1:10550{path}'")).await.success();
        find(ours.as_bytes(), "items").unwrap() == find(&shop.site.admin.get(&path).await.body, "items").unwrap()
    })
    .await;
}

async fn the_till_reads_what_it_may(shop: &Shop) {
    for server in SERVERS {
        let answer = shop.read_api(server, "configmaps").await;
        assert!(answer.contains(r#""colour":"red""#), "{server}: {answer}");
    }
    let refused = shop.read_api(SERVERS[0], "secrets").await;
    assert!(["(Forbidden)", "(ServiceUnavailable)"].iter().any(|it| refused.contains(it)), "{refused}");
}

async fn dns_has_the_pods_addresses(shop: &Shop) {
    let headless = "db-pods.default.svc.cluster.local";
    assert_eq!(shop.look_up(headless).await, shop.addresses());
    for database in ["db-0", "db-1"] {
        assert_eq!(shop.look_up(&format!("{database}.{headless}")).await, [shop.pods.address(database)]);
    }
    let ports = shop.pods.till.run(&format!("busybox nslookup -type=srv _sql._tcp.{headless}.")).await;
    assert!(ports.contains(&format!("8080 db-1.{headless}")), "{ports}");
}

async fn it_sells_through_outages(shop: &mut Shop) {
    assert_none_lost("an outage", shop.outage().await);
    readers_get_the_clusters_slices(shop).await;

    // At worst, the second is long enough for the cluster's news and too short for the kubelet's.
    let is_status = |path: &str| path.contains("/pods/") && path.ends_with("/status");
    shop.site.gate.set(move |head| if is_status(head.uri.path()) { Action::Hang } else { Action::Pass });
    assert_none_lost("a link that returns for a second", shop.flicker().await);
    shop.site.gate.set(|_| Action::Pass);
}

async fn traffic_follows_the_probes(shop: &mut Shop) {
    assert_prompt("a probe fails", shop.fail_probe().await);
    assert_prompt("it passes again", shop.pass_probe().await);
    shop.restore_link().await;
    assert_prompt("a pod turns ready offline", shop.turn_ready_offline().await);
}

async fn it_reopens_after_an_offline_reboot(shop: &mut Shop) {
    let before = shop.addresses();
    let reopening = shop.reboot().await;
    println!("{reopening:?}");
    assert_prompt("a reboot", reopening.map(|it| it.after_ready));
    assert!(shop.addresses().iter().all(|address| !before.contains(address)));
    dns_has_the_pods_addresses(shop).await;
    the_till_reads_what_it_may(shop).await;

    let since = holdfast_tests::node::shop::now();
    shop.restore_link().await;
    readers_get_the_clusters_slices(shop).await;
    assert_none_lost("the link returns after a reboot", shop.tally(since).await);
}

#[test]
fn the_shop_goes_on_selling() {
    crate::alone(async |network| {
        let mut shop = Shop::open(network, Kind::WithHoldfast).await;
        let node = shop.site.admin.get("/api/v1/nodes/shop").await.ok();
        assert!(node["spec"]["providerID"].is_null());
        assert_eq!(node["spec"]["taints"][0], serde_json::json!({ "key": "holdfast.io/edge", "effect": "NoSchedule" }));
        assert_eq!(node["metadata"]["labels"]["kubernetes.azure.com/managed"], "false");
        assert_eq!(shop.look_up(OUTSIDE_NAME).await, [OUTSIDE_ADDRESS]);
        the_till_reads_what_it_may(&shop).await;

        for kills_edge in [false, true] {
            shop.kills_edge = kills_edge;
            it_sells_through_outages(&mut shop).await;
            traffic_follows_the_probes(&mut shop).await;
            if kills_edge {
                // Without its router, a device has no resolver at all.
                shop.device.set_resolvers("");
            }
            it_reopens_after_an_offline_reboot(&mut shop).await;
        }
    });
}
