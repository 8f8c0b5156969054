//! What a node costs behind an edge, beside one whose kubelet talks straight to the apiserver.

use std::time::Duration;

use holdfast_tests::node::device::Device;
use holdfast_tests::node::pod::Pod;
use holdfast_tests::node::{Pace, PrivateNetwork, Site};
use holdfast_tests::relay::Mode;
use serde_json::json;

use crate::report::{bytes, median, row, table, time, timed};

const PODS: usize = 5;
/// The kubelet reports its status every five minutes, and the cloud checks access every nine.
const IDLE: Duration = Duration::from_secs(600);

async fn power_on(device: &mut Device, pods: &[Pod]) -> Duration {
    let before: Vec<_> = pods.iter().map(Pod::starts).collect();
    let is_running = async || pods.iter().zip(&before).all(|(pod, &before)| pod.starts() > before);
    device.power_on();
    timed(holdfast_tests::until("the pods run", is_running)).await.1
}

pub async fn measure(network: PrivateNetwork) {
    let site = Site::start(network, Pace::Usual).await;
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

    shop.link.set(Mode::Up);
    power_on(&mut shop, &ours).await;
    // What a start leaves to be reported is no part of being idle.
    tokio::time::sleep(Duration::from_secs(30)).await;
    let before = [shop.link.bytes(), direct.link.bytes()];
    tokio::time::sleep(IDLE).await;
    assert_eq!(site.readiness("/api/v1/nodes/shop").await, "True");
    let used = [shop.link.bytes() - before[0], direct.link.bytes() - before[1]];
    row("Idle, on the link, an hour", &used.map(|count| bytes(count * 3600 / IDLE.as_secs())));
}
