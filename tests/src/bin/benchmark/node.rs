//! What a node costs behind an edge, beside one whose kubelet talks straight to the apiserver.

use std::time::Duration;

use holdfast_tests::node::device::Device;
use holdfast_tests::node::pod::Pod;
use holdfast_tests::node::{Pace, PrivateNetwork, Site};
use holdfast_tests::relay::Mode;
use serde_json::json;

use crate::frames::{self, TRACING};
use crate::report::{an_hour, bytes, median, row, table, time, timed};

const PODS: usize = 5;

async fn power_on(device: &mut Device, pods: &[Pod]) -> Duration {
    let before: Vec<_> = pods.iter().map(Pod::starts).collect();
    let is_running = async || pods.iter().zip(&before).all(|(pod, &before)| pod.starts() > before);
    device.power_on();
    timed(holdfast_tests::until("the pods run", is_running)).await.1
}

/// The bytes of all IP packets that the device has sent or got since the first call, whatever they were for.
async fn all_packets(device: &Device) -> u64 {
    let count = "nft list table ip traffic 2>/dev/null || nft 'add table ip traffic
        add chain ip traffic inbound { type filter hook prerouting priority 0; }; add rule ip traffic inbound iifname eth0 counter
        add chain ip traffic outbound { type filter hook postrouting priority 0; }; add rule ip traffic outbound oifname eth0 counter'";
    let listing = device.run(count).await.success();
    listing.lines().filter_map(|line| line.split_once(" bytes ")?.1.parse::<u64>().ok()).sum()
}

pub async fn measure(network: PrivateNetwork, idle: Duration) {
    let mut site = Site::start(network, Pace::Usual).await;
    site.create_files().await;
    let (mut shop, mut direct) = tokio::join!(site.edge_device(), site.direct_device());
    let ours = site.deploy("ours", PODS, json!({}), site.pod_spec("shop").await).await;
    let theirs = site.deploy("theirs", PODS, json!({}), site.pod_spec("direct").await).await;
    table(&[&format!("A node with {PODS} pods"), "Holdfast", "Baseline"]);

    shop.link.set(Mode::Cut);
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..5 {
        shop.cut_power();
        direct.cut_power();
        times[0].push(power_on(&mut shop, &ours).await);
        shop.cut_power();
        times[1].push(power_on(&mut direct, &theirs).await);
    }
    row("Power-on to running pods, offline for Holdfast", &times.map(|times| time(median(times))));

    for (name, value) in TRACING {
        site.cloud.command.env(name, value);
        shop.set_variable(name, value);
    }
    site.cloud.restart().await;
    shop.link.set(Mode::Up);
    power_on(&mut shop, &ours).await;
    // What a start leaves to be reported is no part of being idle.
    tokio::time::sleep(Duration::from_secs(60)).await;
    let logs = || [site.cloud.process.log(), shop.log("edge")];
    let counts = || [&shop.link, &direct.link].map(|link| [link.bytes(), link.metered_bytes()]);
    let (from, before) = (logs().map(|log| log.len()), counts());
    tokio::join!(all_packets(&shop), all_packets(&direct));
    tokio::time::sleep(idle).await;
    let of_devices = [all_packets(&shop).await, all_packets(&direct).await];
    assert_eq!(site.readiness("/api/v1/nodes/shop").await, "True");
    let ([hub_log, edge_log], after) = (logs(), counts());
    let used = |count: usize| [0, 1].map(|node| after[node][count] - before[node][count]);
    row("Idle, on the link, an hour", &used(0).map(|count| bytes(an_hour(count, idle))));
    row("The same, with TCP/IP headers", &used(1).map(|count| bytes(an_hour(count, idle))));
    row("All packets of the device, an hour", &of_devices.map(|count| bytes(an_hour(count, idle))));
    frames::report([&hub_log, &edge_log], from, idle, used(1)[0]);
}
