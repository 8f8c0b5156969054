//! What is there while a device is online, and not when it is alone. Each begins and ends with a shop that sells.

use std::time::{Duration, Instant};

use holdfast_tests::api::Api;
use holdfast_tests::node::shop::{OUTSIDE_ADDRESS, OUTSIDE_NAME};
use holdfast_tests::node::vm::{Boot, Cable, Clock, FIRST_ADDRESS, PATIENCE};
use holdfast_tests::node::{GATEWAY, image};
use holdfast_tests::within;

use crate::shop::{NODE, NODE_PORTS, Shop, UNUSED_IMAGE, report};

const SECOND_ADDRESS: &str = "10.200.1.6";
const THIRD_ADDRESS: &str = "10.200.1.7";

/// As a DHCP client does.
async fn learn_name_server(shop: &mut Shop) {
    shop.run(&format!("echo nameserver {GATEWAY} >/run/resolv.conf")).await;
}

async fn node_ports_answer(address: &str) {
    for port in NODE_PORTS {
        let client =
            Api::with_client(format!("http://{address}:{port}"), |client| client.timeout(Duration::from_secs(5)));
        within(PATIENCE, &format!("{address}:{port} answers"), async || client.get("/").await.code == 200).await;
    }
}

pub async fn asks_no_name_server_for_its_own_name(shop: &mut Shop) {
    learn_name_server(shop).await;
    let before = shop.vm.lan.dns_queries().await;
    // The kubelet looks its name up more often than it renews its lease.
    for _ in 0..3 {
        let lease = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/shop";
        let renewed = shop.site.admin.get(lease).await.ok();
        within(PATIENCE, "it renews", async || shop.site.admin.get(lease).await.ok() != renewed).await;
    }
    assert_eq!(shop.vm.lan.dns_queries().await, before);
    shop.run(&format!("getent hosts {OUTSIDE_NAME}")).await;
    assert!(shop.vm.lan.dns_queries().await > before, "queries are counted");
}

pub async fn with_the_cable_out_and_the_router_late(shop: &mut Shop) {
    shop.would_survive().await;
    shop.go_offline();
    // A power cut can leave these so.
    shop.run("truncate --size 0 /var/lib/cni/results/*; sync").await;
    shop.boot(Boot { cable: Cable::Out, clock: Clock::In1970, ..Boot::default() }).await;
    report("From a boot in 1970 with the cable out to an open shop", shop.last_opening);
    shop.would_survive().await;

    shop.vm.set_cable(Cable::In).await;
    node_ports_answer(FIRST_ADDRESS).await;
    shop.vm.until("what the helper has added is gone", "! (ip address; ip route) | grep 'metric 10443'").await;
    learn_name_server(shop).await;
    // From a pod's image, at the address that pods have for DNS.
    let ask = format!(
        "ctr -n k8s.io run --rm --net-host {} ask busybox nslookup -type=a {OUTSIDE_NAME}. 169.254.20.1",
        image::NAME
    );
    shop.vm.until("names outside the cluster resolve", &format!("{ask} | grep {OUTSIDE_ADDRESS}")).await;
    shop.sells().await;
}

pub async fn with_a_new_address(shop: &mut Shop) {
    shop.go_offline();
    shop.vm.lan.lease(SECOND_ADDRESS);
    shop.boot(Boot::default()).await;
    node_ports_answer(SECOND_ADDRESS).await;
    report("From an offline boot with a new address to an open shop", shop.last_opening);

    // And while it runs.
    shop.vm.set_cable(Cable::Out).await;
    shop.vm.until("it keeps its address", &format!("ip address show lo | grep {SECOND_ADDRESS}")).await;
    shop.sells().await;
    shop.vm.lan.lease(THIRD_ADDRESS);
    shop.vm.set_cable(Cable::In).await;
    let start = Instant::now();
    node_ports_answer(THIRD_ADDRESS).await;
    shop.sells().await;
    report("From a change of address to an open shop", start.elapsed());

    shop.go_online().await;
    for path in [NODE, "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices"] {
        let has_it = async || shop.site.admin.get(path).await.text().contains(&format!("\"{THIRD_ADDRESS}\""));
        within(PATIENCE, "the cluster has the new address", has_it).await;
    }
}

pub async fn an_evicted_pod_starts_again(shop: &mut Shop) {
    shop.go_offline();
    shop.run("cd /var/lib/kubelet/pods/*/volumes/kubernetes.io~empty-dir/out && head -c 2M /dev/zero >large").await;
    shop.until_status("it is not running (Evicted)").await;
    let start = Instant::now();
    shop.sells().await;
    report("From an eviction offline to an open shop", start.elapsed());
    shop.go_online().await;
}

pub async fn with_a_full_disk(shop: &mut Shop) {
    let images = "ctr -n k8s.io images list --quiet | grep -v sha256";
    let before = shop.run(images).await;
    shop.fill_disk(87).await;
    shop.until_condition("LowDiskSpace", "True", "low on room").await;
    shop.go_offline();
    shop.fill_disk(95).await;
    shop.vm.until("the unused image is gone", &format!("! {images} | grep {UNUSED_IMAGE}")).await;
    assert_eq!(shop.run(images).await, before.replace(&format!("{UNUSED_IMAGE}\n"), ""));
    shop.sells().await;
    shop.would_survive().await;
    shop.boot(Boot::default()).await;
    shop.until_status("Disk:   low on room").await;

    shop.fill_disk(100).await;
    shop.until_status("is full").await;
    shop.run("rm /filler").await;
    shop.go_online().await;
    shop.until_condition("LowDiskSpace", "False", "").await;
}

pub async fn its_node_is_deleted(shop: &mut Shop) {
    shop.go_offline();
    shop.until_status("Link:   down").await;
    let old = shop.site.admin.delete(NODE).await.ok();
    let pods = "/api/v1/pods?fieldSelector=spec.nodeName=shop";
    within(PATIENCE, "its pods are deleted", async || shop.site.admin.items(pods).await.is_empty()).await;
    shop.sells().await;

    let start = Instant::now();
    shop.reconnect();
    shop.until_condition("OfflineReady", "False", "the cluster has no Node").await;
    shop.go_online().await;
    report("From the link's return without a Node to an open shop", start.elapsed());
    let new = shop.site.admin.get(NODE).await.ok();
    assert_ne!(new["metadata"]["uid"], old["details"]["uid"]);
    let cidr = new["spec"]["podCIDR"].as_str().unwrap();
    shop.run(&format!("grep {cidr} /etc/cni/net.d/00-holdfast.conflist")).await;
    let prefix = cidr.trim_end_matches("0/24");
    for pod in shop.site.admin.items(pods).await.iter().filter(|pod| pod["spec"]["hostNetwork"] != true) {
        assert!(pod["status"]["podIP"].as_str().is_none_or(|ip| ip.starts_with(prefix)), "{pod}");
    }
    shop.until_condition("OfflineReady", "True", "").await;
}
