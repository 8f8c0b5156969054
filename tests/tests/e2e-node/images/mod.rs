//! Images over the link, from a real registry, to a played containerd. The test `images` has a real one.

mod access;
mod bounds;

use std::time::Duration;

use holdfast_proto::images::Digest;
use holdfast_tests::images::registry::{Kind, LOGIN, Registry};
use holdfast_tests::images::shop::{Shop, world};
use holdfast_tests::images::side_server::RETRY_AFTER;
use holdfast_tests::images::{ARCHITECTURE, Image, Packing, noise};
use holdfast_tests::relay::Mode;
use holdfast_tests::{World, until};
use serde_json::json;

const SIZE: usize = 400_000;
/// What a pull may cost beside its layers.
const OVERHEAD: u64 = 30_000;

async fn registry(world: &World, kind: Kind) -> Registry {
    Registry::start(&world.cluster, ([127, 0, 0, 1], 0).into(), kind).await
}

/// Versions of one layer, which differ in a few bytes.
fn layer(version: u8) -> Vec<u8> {
    let mut layer = noise(1, SIZE);
    layer.splice(1000..1000, vec![version; version.into()]);
    layer
}

/// Pulls as the kubelet does, again and again.
async fn until_pulled(shop: &Shop, name: &str, login: &str) -> Digest {
    let mut pulled = None;
    until("the image is pulled", async || {
        pulled = shop.containerd.pull(name, login).await.ok();
        pulled.is_some()
    })
    .await;
    pulled.unwrap()
}

#[tokio::test]
async fn a_new_version_crosses_as_a_patch_and_is_there_offline() {
    let world = world(&[]).await;
    let (registry, mut shop) = (registry(&world, Kind::Basic).await, Shop::open(&world, "a", &[]).await);
    let name = registry.name("till:latest");
    shop.give(&name).await;
    let mut newest = None;
    for (version, packing) in [(1, Packing::Gzip), (2, Packing::Gzip), (3, Packing::Zstd), (4, Packing::Plain)] {
        let ours = Image::new(&[&[version], &layer(version)], packing, json!({}));
        let other = Image::of(&[&noise(version.into(), SIZE / 2)]);
        let digest = registry.push_index("till:latest", &[("s390x", &other), (ARCHITECTURE, &ours)]).await;
        let cost = shop.cost_of(&name, LOGIN).await;
        assert!(cost < OVERHEAD + if version == 1 { SIZE as u64 } else { 0 }, "version {version} took {cost} bytes");
        assert_eq!(shop.containerd.pull(&name, LOGIN).await, Ok(digest));
        newest = Some(digest);
    }
    let large = || shop.blobs().iter().filter(|(size, _)| *size > SIZE as u64 / 2).count();
    until("the current and the last version are left", async || large() == 2).await;

    // The next version has begun to arrive when the link falls.
    registry.push("till:latest", &Image::of(&[&noise(9, SIZE)])).await;
    shop.edge.link.set(Mode::Slow { bits_per_second: 200_000, round_trip: Duration::ZERO });
    let is_under_way = async || shop.edge.status().await["images"][0]["downloadedBytes"].as_u64() > Some(0);
    tokio::select! {
        outcome = shop.containerd.pull(&name, LOGIN) => panic!("{outcome:?}"),
        () = until("it is under way", is_under_way) => {}
    }
    assert!(shop.edge.status_text().await.contains(&format!("Downloading {name}: ")));
    shop.edge.restart_offline().await;
    shop.containerd.clear();
    assert_eq!(until_pulled(&shop, &name, LOGIN).await, newest.unwrap());
    assert_eq!(shop.containerd.pull(&registry.name(&format!("till@{}", newest.unwrap())), LOGIN).await.ok(), newest);
    assert_eq!(
        shop.containerd.pull(&registry.name("till:other"), LOGIN).await,
        Err(503),
        "it is not sent to the registry"
    );
}

#[tokio::test]
async fn a_download_goes_on_from_its_byte_after_each_cut_and_restart() {
    let mut world = world(&[]).await;
    let (registry, mut shop) = (registry(&world, Kind::Open).await, Shop::open(&world, "a", &[]).await);
    let size = 5 * SIZE as u64;
    let name = registry.push("till:1", &Image::of(&[&noise(1, size as usize)])).await;
    shop.give(&name).await;
    let before = shop.edge.link.bytes();
    shop.edge.link.set(Mode::Slow { bits_per_second: 3_000_000, round_trip: Duration::from_millis(20) });
    // The pod has no credentials to lose, so containerd need not ask again.
    shop.containerd.request(http::Method::HEAD, &name.parse().unwrap(), "manifests/1", "").await.expect(200);
    for step in 1..=3 {
        until("a part has arrived", async || shop.blobs().first().is_some_and(|it| it.0 > size * step / 5)).await;
        match step {
            1 => {
                let mode = shop.edge.link.mode();
                shop.edge.cut().await;
                shop.edge.link.set(mode);
            }
            2 => shop.edge.restart().await,
            _ => world.cloud.restart().await,
        }
    }
    until("all has arrived", async || shop.blobs().first().is_some_and(|it| it.0 > size)).await;
    until_pulled(&shop, &name, "").await;
    let cost = shop.edge.link.bytes() - before;
    assert!(cost < size + size / 6, "{cost} bytes");
}

#[tokio::test]
async fn a_damaged_blob_is_fetched_again_and_a_registry_that_lies_is_not_believed() {
    let world = world(&[]).await;
    let (registry, shop) = (registry(&world, Kind::Open).await, Shop::open(&world, "a", &[]).await);
    let damage = |path: &std::path::Path| {
        let mut bytes = std::fs::read(path).unwrap();
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
        std::fs::write(path, bytes).unwrap();
    };
    let first = registry.push("till:1", &Image::of(&[&layer(1)])).await;
    shop.give(&first).await;
    shop.cost_of(&first, "").await;
    shop.blobs().iter().for_each(|(_, path)| damage(path));
    shop.containerd.clear();
    assert!(shop.cost_of(&first, "").await > SIZE as u64);

    let second = registry.push("till:2", &Image::of(&[&layer(2)])).await;
    shop.give(&second).await;
    damage(&shop.blobs()[0].1);
    assert!(shop.cost_of(&second, "").await > SIZE as u64, "its base is damaged, so it crosses whole");

    let image = Image::of(&[&noise(3, 1000)]);
    let (third, hex) = (registry.push("till:3", &image).await, Digest::of(&image.blobs[1]).hex());
    let in_registry = registry.storage.join(format!("docker/registry/v2/blobs/sha256/{}/{hex}/data", &hex[..2]));
    damage(&in_registry);
    shop.give(&third).await;
    assert_eq!(shop.containerd.pull(&third, "").await, Err(0), "a download that is stuck must not keep the kubelet");
    assert!(shop.edge.status_text().await.contains("does not match its digest"));
    damage(&in_registry);
    assert_eq!(until_pulled(&shop, &third, "").await, image.digest());
}

#[tokio::test]
async fn shops_share_one_download_and_one_patch_and_the_hub_waits_when_it_is_asked_to() {
    let world = world(&[]).await;
    let registry = registry(&world, Kind::Tokens).await;
    let shops = [Shop::open(&world, "a", &[]).await, Shop::open(&world, "b", &[]).await];
    for version in 1..=2 {
        let name = registry.push(&format!("till:{version}"), &Image::of(&[&layer(version)])).await;
        registry.side.state.lock().refusals = usize::from(version == 2);
        futures::future::join_all(shops.iter().map(|shop| shop.give(&name))).await;
        futures::future::join_all(shops.iter().map(|shop| until_pulled(shop, &name, LOGIN))).await;
    }
    let (downloads, has_seen_credentials) = {
        let state = registry.side.state.lock();
        (state.downloads.clone(), state.has_seen_credentials)
    };
    let [_, (refused, _), (repeated, _)] = downloads[..] else { panic!("{downloads:?}") };
    assert!(repeated - refused >= Duration::from_secs(RETRY_AFTER) && !has_seen_credentials);
    assert_eq!(world.cloud.admin.metric("holdfast_cloud_image_layers_total", &["patch"]).await, 1.0);
}
