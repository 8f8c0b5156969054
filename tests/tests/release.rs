//! A release never closes a shop: a stock kubelet and containerd, the real controllers and a real registry at 64 kbit/s.
//! It needs root: `cargo test --test release`. The benchmark has the seconds.

use std::time::Duration;

use holdfast_tests::node::in_private_network;
use holdfast_tests::node::releases::{Outcome, Releases};
use holdfast_tests::node::shop::{Kind, Shop};
use holdfast_tests::until;
use holdfast_tests::workloads::Shape;

/// Less than any of the outages, so a shop that has waited for one to end is over it.
const SWAP: Duration = Duration::from_secs(18);
/// The same for the outages that begin with a power cut, or in which a version falls back.
const SWAP_AND_START: Duration = Duration::from_secs(40);

fn check(what: &str, outcome: Outcome, limit: Duration, versions: &[&str]) {
    println!("{what}: {:.1?}", outcome.closed);
    assert!(outcome.closed.iter().all(|&closed| closed < limit), "{what}: {outcome:?}");
    assert!(outcome.versions.iter().all(|sold| sold == versions), "{what}: {outcome:?}");
}

async fn ship_as_the_demo_does(shop: &mut Shop) {
    shop.ship("demo").await;
    let has_begun = |line: &String| line.starts_with("Downloading default/db-") && line.contains(" kB of ");
    until("`status` shows how far the download is", async || shop.updates().await.iter().any(has_begun)).await;
    until("both databases are updated", async || {
        let status =
            shop.site.admin.get("/apis/apps/v1/namespaces/default/statefulsets/db").await.ok()["status"].take();
        status["updatedReplicas"] == 2 && status["readyReplicas"] == 2
    })
    .await;
}

#[test]
fn the_shop_sells_through_any_release() {
    in_private_network(async |network| {
        let mut shop = Shop::open(network, Kind::WithHoldfast).await;
        ship_as_the_demo_does(&mut shop).await;
        let mut shop = Releases::in_shop(shop, Kind::WithHoldfast).await;
        check("a restart", shop.restart().await, SWAP, &["1"]);
        check("a cut during the download", shop.cut_during_download().await, SWAP, &["1", "2"]);
        check("a reboot during the download", shop.reboot_during_download().await, SWAP_AND_START, &["2", "3"]);
        check("three missed releases", shop.missed_releases().await, SWAP, &["3", "6"]);
        check("a cut during the swap", shop.cut_during_swap().await, SWAP, &["6", "7"]);
        for (flaw, cause) in
            [("-no-image", "8-no-image: not found"), ("-no-secret", "the Secret v9-no-secret does not exist")]
        {
            check(flaw, shop.undo_flawed(flaw).await, SWAP, &["7"]);
            for shape in Shape::ALL {
                let complaints = shape.complaints(&shop.shop.site.admin).await;
                assert!(complaints.contains(cause), "{shape:?}: {complaints}");
            }
        }
        check("a broken version", shop.broken_version().await, SWAP_AND_START, &["7"]);
        check("kube-proxy and DNS", shop.update_addons().await, SWAP_AND_START, &["7"]);
        assert_eq!(shop.shop.updates().await, [""; 0]);
    });
}
