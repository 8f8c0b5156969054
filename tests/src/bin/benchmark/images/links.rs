//! Images over bad links. containerd is played, and so is the client that pulls directly over the same link.

use std::time::Duration;

use holdfast_proto::images::Digest;
use holdfast_tests::World;
use holdfast_tests::api::Api;
use holdfast_tests::images::registry::{Kind, Registry};
use holdfast_tests::images::shop::{Shop, start_hub, world};
use holdfast_tests::images::{Image, Packing, noise};
use holdfast_tests::relay::{Mode, Relay};
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::links::{FAR, Link, Renewals, SLOW, renew};
use crate::report::{bytes, row, table, time, timed};

const PATIENCE: Duration = Duration::from_secs(1800);
/// A direct pull over a link that falls starts again each time, so it gets no longer than this.
const DIRECT_PATIENCE: Duration = Duration::from_secs(600);

/// Downloads a layer from the registry, from its start after each cut, as containerd does.
async fn pull_directly(registry: &Registry, link: Link, repository: &str, layer: Digest) -> String {
    let relay = Relay::to(registry.link.address).await;
    let (api, path) = (Api::new(format!("https://{}", relay.address)), format!("/v2/{repository}/blobs/{layer}"));
    let pull = async {
        while api.get(&path).await.code != 200 {
            sleep(Duration::from_millis(200)).await;
        }
    };
    let (pulled, took) = tokio::select! {
        biased;
        never = link.play(&relay) => never,
        pulled = timed(timeout(DIRECT_PATIENCE, pull)) => pulled,
    };
    format!("{}{}; {}", if pulled.is_ok() { "" } else { "Not in " }, time(took), bytes(relay.bytes()))
}

/// With [`Link::Falling`] the agent is killed after a third, and the hub after two.
async fn pull(world: &World, registry: &Registry, name: &str, link: Link, size: usize) -> Vec<String> {
    let image = Image::new(&[&noise(size as u64, size)], Packing::Plain, json!({}));
    let (mut hub, mut shop) = (start_hub(&world.cluster, &[]).await, Shop::open(world, name, &[]).await);
    let image_name = registry.push(&format!("{name}:1"), &image).await;
    shop.give(&image_name).await;
    let relay = Relay::to(hub.address).await;
    shop.edge.cut().await;
    shop.edge.link.retarget(relay.address);
    shop.edge.reconnect().await;
    let (before, connections, mut renewals) = (relay.bytes(), relay.connections(), Renewals::default());
    let (api, containerd) = (shop.edge.api.clone(), shop.containerd.clone());
    let pull = async {
        while containerd.pull(&image_name, "").await.is_err() {
            sleep(Duration::from_secs(5)).await;
        }
    };
    let restart = async {
        for third in (1..=2).filter(|_| matches!(link, Link::Falling)) {
            while relay.bytes() < (size * third / 3) as u64 {
                sleep(Duration::from_secs(1)).await;
            }
            if third == 1 { shop.edge.restart().await } else { hub.restart().await }
        }
        std::future::pending().await
    };
    let ours = async {
        let (pulled, took) = tokio::select! {
            biased;
            never = link.play(&relay) => never,
            never = restart => never,
            never = renew(world, &api, &mut renewals), if !matches!(link, Link::Falling) => never,
            pulled = timed(timeout(PATIENCE, pull)) => pulled,
        };
        let used = match link {
            Link::Steady(Mode::Slow { bits_per_second, .. }) => {
                format!("{:.0}%", 800.0 * size as f64 / took.as_secs_f64() / f64::from(bits_per_second))
            }
            _ => String::new(),
        };
        let took = format!("{}{}", if pulled.is_ok() { "" } else { "Not in " }, time(took));
        vec![
            took,
            used,
            bytes(relay.bytes() - before),
            if matches!(link, Link::Falling) { String::new() } else { renewals.to_string() },
            (relay.connections() - connections).to_string(),
        ]
    };
    let (mut cells, direct) = tokio::join!(ours, pull_directly(registry, link, name, Digest::of(&image.blobs[1])));
    cells.push(direct);
    cells
}

pub async fn measure() {
    let world = world(&[]).await;
    let registry = Registry::start(&world.cluster, ([127, 0, 0, 1], 0).into(), Kind::Open).await;
    table(&["An image", "Time", "Of the link", "On the link", "Slowest lease", "New connections", "Direct"]);
    let measure = async |title, name, link, size| row(title, &pull(&world, &registry, name, link, size).await);
    // These wait for their links, so they can run side by side.
    tokio::join!(
        measure("100 MB at 1 Mbit/s, cut for 1 s in every 5, with two restarts", "falling", Link::Falling, 100_000_000),
        measure("2 MB at 64 kbit/s, 600 ms", "slow", Link::Steady(SLOW), 2_000_000),
        measure("200 MB at 10 Mbit/s, 2 s", "far", Link::Steady(FAR), 200_000_000),
    );
}
