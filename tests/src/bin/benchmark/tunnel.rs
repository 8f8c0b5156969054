//! What the tunnel costs, beside a node that the apiserver reaches directly.

use std::fs::File;
use std::io::Write;
use std::time::{Duration, Instant};

use holdfast_tests::World;
use holdfast_tests::cloud::Cloud;
use holdfast_tests::conversation::Conversation;
use holdfast_tests::node::device::Device;
use holdfast_tests::node::pod::Pod;
use holdfast_tests::node::{Pace, PrivateNetwork, Site, TUNNEL};
use holdfast_tests::objects::labels;
use holdfast_tests::process::{free_address, run};
use holdfast_tests::relay::Mode;
use serde_json::json;

use crate::report::{bytes, row, table, time, timed, typical};

const SIZE: u64 = 1_000_000_000;
const SLOW: Mode = Mode::Slow { bits_per_second: 1_000_000, round_trip: Duration::from_millis(50) };
/// For each direction. Together they are longer than a node's grace period.
const FILLED_FOR: Duration = Duration::from_secs(30);

/// It does not compress.
fn write_noise(site: &Site) {
    let (mut file, mut random, mut piece) =
        (File::create(site.cluster.path("pods/noise")).unwrap(), fastrand::Rng::new(), vec![0; 1_000_000]);
    for _ in 0..SIZE / piece.len() as u64 {
        random.fill(&mut piece);
        file.write_all(&piece).unwrap();
    }
}

/// kubectl's arguments for a copy from the pod, and to it.
fn copies(pod: &Pod) -> [[String; 3]; 2] {
    let inside = |name| format!("{}:/out/{name}", pod.name);
    [["cp".into(), inside("noise"), "pods/copy".into()], ["cp".into(), "pods/noise".into(), inside("copy")]]
}

async fn copy_speed(site: &Site, arguments: &[String; 3]) -> String {
    let command = site.cluster.as_admin("kubectl", &arguments.each_ref().map(String::as_str)).await;
    let (output, taken) = timed(run(command)).await;
    output.success();
    assert_eq!(site.cluster.path("pods/copy").metadata().unwrap().len(), SIZE);
    std::fs::remove_file(site.cluster.path("pods/copy")).unwrap();
    format!("{}/s", bytes((SIZE as f64 / taken.as_secs_f64()) as u64))
}

async fn echo(site: &Site, pod: &Pod) -> Conversation {
    let mut cat =
        Conversation::through_pipes(site.cluster.as_admin("kubectl", &["exec", "-i", &pod.name, "--", "cat"]).await);
    keystroke(&mut cat).await;
    cat
}

async fn keystroke(cat: &mut Conversation) {
    cat.say("k").await;
    cat.expect("k").await;
}

/// The peak resident memory of the edge and of the hub.
async fn peaks(site: &Site, shop: &Device) -> [u64; 2] {
    let status = shop.run("grep VmHWM /proc/$(cat /run/edge.pid)/status").await.success();
    let kibibytes: u64 = status.split_whitespace().nth(1).unwrap().parse().unwrap();
    [kibibytes * 1024, site.cloud.process.figure("status", "VmHWM")]
}

async fn on_a_full_link(site: &Site, shop: &Device, pod: &Pod) {
    let mut cat = echo(site, pod).await;
    let watch = "HOME=/run exec bin/kubectl -s http://127.0.0.1:10550 get services -w --show-labels";
    let mut watcher = Conversation::through_pipes(shop.command(watch));
    watcher.expect("kubernetes").await;
    shop.link.set(SLOW);
    table(&[
        "1 Mbit/s and 50 ms, filled by a copy",
        "The link's use",
        "Slowest keystroke",
        "Slowest update",
        "The node",
    ]);
    for (name, arguments) in ["From the pod", "To the pod"].into_iter().zip(copies(pod)) {
        tokio::time::sleep(Duration::from_secs(5)).await;
        let _copy = Conversation::through_pipes(
            site.cluster.as_admin("kubectl", &arguments.each_ref().map(String::as_str)).await,
        );
        let (start, before, mut slowest, mut is_ready) = (Instant::now(), shop.link.bytes(), [Duration::ZERO; 2], true);
        while start.elapsed() < FILLED_FOR {
            slowest[0] = slowest[0].max(timed(keystroke(&mut cat)).await.1);
            let round = fastrand::u32(100_000..).to_string();
            let update = async {
                site.admin
                    .patch("/api/v1/namespaces/default/services/kubernetes", &labels(json!({ "round": round })))
                    .await
                    .ok();
                watcher.expect(&round).await
            };
            slowest[1] = slowest[1].max(timed(update).await.1);
            is_ready &= site.readiness("/api/v1/nodes/shop").await == "True";
        }
        let used = (shop.link.bytes() - before) as f64 * 8.0 / start.elapsed().as_secs_f64() / 1e3;
        row(
            name,
            &[
                format!("{used:.0} kbit/s"),
                time(slowest[0]),
                time(slowest[1]),
                if is_ready { "Ready" } else { "Not Ready" }.into(),
            ],
        );
    }
}

/// The bytes of two nodes' links in a minute, one at a hub with a tunnel and one at a hub without. They have no kubelet.
async fn unused() -> [u64; 2] {
    let listen = format!("--tunnel-listen={}", free_address());
    let mut world =
        World::with(&json!({ "kubelet": { "enabled": true }, "tunnel": { "enabled": true } }), &[&listen]).await;
    let (mut edges, mut hubs) = (Vec::new(), Vec::new());
    for name in ["with", "without"] {
        let (edge, address) = world.node_edge(name, &["--kubelet"]).await;
        let status = json!({ "addresses": [{ "type": "InternalIP", "address": "192.0.2.2" }], "daemonEndpoints": { "kubeletEndpoint": { "Port": 10250 } } });
        let kubelet = edge.as_kubelet(address);
        kubelet.post("/api/v1/nodes", &json!({ "metadata": { "name": name }, "status": status })).await.ok();
        kubelet.get(&format!("/api/v1/nodes/{name}")).await.ok();
        edges.push(edge);
        let plain = Cloud::start(&world.cluster, &world.admin.base, &[]).await;
        hubs.push(std::mem::replace(&mut world.cloud, plain));
    }
    tokio::time::sleep(Duration::from_secs(5)).await;
    let before = [0, 1].map(|index| edges[index].link.bytes());
    tokio::time::sleep(Duration::from_secs(60)).await;
    [0, 1].map(|index| edges[index].link.bytes() - before[index])
}

pub async fn measure(network: PrivateNetwork) {
    let mut site = Site::with_flags(network, Pace::Usual, &["--kubelet-preferred-address-types=InternalIP"]).await;
    site.cloud = site.replica_with_tunnel(TUNNEL).await;
    site.create_files().await;
    let (shop, _direct) = tokio::join!(site.edge_device(), site.direct_device());
    let ours = site.deploy("ours", 1, json!({}), site.pod_spec("shop").await).await.remove(0);
    let theirs = site.deploy("theirs", 1, json!({}), site.pod_spec("direct").await).await.remove(0);
    write_noise(&site);

    table(&["", "Tunnel", "Direct"]);
    let mut keystrokes = Vec::new();
    for pod in [&ours, &theirs] {
        let mut cat = echo(&site, pod).await;
        keystrokes.push(time(typical(500, async |_| keystroke(&mut cat).await).await));
    }
    row("A keystroke and its echo", &keystrokes);
    let before = peaks(&site, &shop).await;
    for (index, name) in ["`kubectl cp` of 1 GB from a pod", "The same to a pod"].into_iter().enumerate() {
        row(name, &[copy_speed(&site, &copies(&ours)[index]).await, copy_speed(&site, &copies(&theirs)[index]).await]);
    }
    let after = peaks(&site, &shop).await;
    for (index, name) in ["The edge's peak memory, before and after", "The hub's"].into_iter().enumerate() {
        row(name, &[format!("{}, {}", bytes(before[index]), bytes(after[index])), String::new()]);
    }

    let ((), idle) = tokio::join!(on_a_full_link(&site, &shop, &ours), unused());
    table(&["", "With a tunnel", "Without"]);
    row("An idle edge's link in a minute", &idle.map(bytes));
}
