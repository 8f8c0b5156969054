//! The store and the cache stay within their bounds, and an image arrives all the same.

use std::time::Duration;

use holdfast_tests::images::registry::{Kind, LOGIN};
use holdfast_tests::images::shop::{Shop, world};
use holdfast_tests::images::{Image, noise};

use super::{SIZE, layer, registry, until_pulled};

#[tokio::test]
async fn the_store_and_the_cache_give_way() {
    let (store, cache) = (SIZE as u64 * 3 / 2, SIZE as u64 * 5 / 2);
    let world = world(&[&format!("--image-cache-size={cache}")]).await;
    let mut shop = Shop::open(&world, "a", &[&format!("--image-store-size={store}")]).await;
    let registry = registry(&world, Kind::Open).await;
    let pull = async |shop: &Shop, name: &str, layer: &[u8]| {
        let name = registry.push(name, &Image::of(&[layer])).await;
        shop.give(&name).await;
        let outcome = shop.containerd.pull(&name, "").await.map(drop);
        let stored: u64 = shop.blobs().iter().map(|(size, _)| size).sum();
        let cached = world.cloud.admin.metric("holdfast_cloud_image_cache_bytes", &[]).await;
        assert!(stored <= store && cached <= cache as f64, "{name}: {stored} and {cached} bytes");
        outcome
    };
    for version in 1..=3 {
        pull(&shop, &format!("till:{version}"), &layer(version)).await.unwrap();
    }
    pull(&shop, "large:1", &noise(2, 2 * SIZE)).await.unwrap();
    assert!(shop.edge.status_text().await.contains("the store has no room for it"));
    assert!(shop.blobs()[0].0 >= SIZE as u64, "nothing is evicted in vain");
    assert_eq!(pull(&shop, "huge:1", &noise(3, 3 * SIZE)).await, Err(307), "the hub cannot carry it");

    shop.helper = None;
    pull(&shop, "sign:1", &[b"text that would pack well ".repeat(9999), noise(4, 99)].concat()).await.unwrap();
}

#[tokio::test]
async fn a_patch_that_the_hub_has_no_room_for_gives_way_to_the_whole_layer() {
    let world = world(&[&format!("--image-cache-size={}", SIZE * 5 / 2)]).await;
    let (registry, shop) = (registry(&world, Kind::Open).await, Shop::open(&world, "a", &[]).await);
    for version in 1..=2 {
        let name = registry.push(&format!("till:{version}"), &Image::of(&[&layer(version)])).await;
        shop.give(&name).await;
        assert!(shop.cost_of(&name, "").await > SIZE as u64);
    }
}

#[tokio::test]
async fn an_image_that_is_stuck_keeps_no_other_waiting() {
    let world = world(&[]).await;
    let (throttling, other) = (registry(&world, Kind::Tokens).await, registry(&world, Kind::Open).await);
    let shop = Shop::open(&world, "a", &[]).await;
    let layers = [1, 2, 3, 4].map(|seed| noise(seed, 1000));
    let stuck = throttling.push("sign:1", &Image::of(&layers.each_ref().map(Vec::as_slice))).await;
    let wanted = other.push("till:1", &Image::of(&[&noise(5, 1000)])).await;
    throttling.side.state.lock().refusals = usize::MAX;
    shop.give(&stuck).await;
    shop.give(&wanted).await;

    assert!(shop.containerd.pull(&stuck, LOGIN).await.is_err());
    let pull = tokio::time::timeout(Duration::from_secs(60), shop.containerd.pull(&wanted, ""));
    pull.await.expect("it waits behind the other").unwrap();
    throttling.side.state.lock().refusals = 0;
    until_pulled(&shop, &stuck, LOGIN).await;
}
