//! The seconds for which a release closes the shop, behind an edge and without Holdfast.

use holdfast_tests::node::in_private_network;
use holdfast_tests::node::releases::{Outcome, Releases};
use holdfast_tests::node::shop::{Kind, Shop};

use crate::report::{row, table};

fn print(name: &str, Outcome { closed, .. }: Outcome) {
    row(name, &closed.map(|closed| format!("{:.0}", closed.as_secs_f32())));
}

pub fn measure() {
    for (kind, title) in [(Kind::WithHoldfast, "With Holdfast"), (Kind::Direct, "Baseline")] {
        table(&[title, "DaemonSet", "With `maxSurge`", "StatefulSet", "`Recreate`", "Rolling Deployment"]);
        in_private_network(async |network| {
            let mut shop = Releases::in_shop(Shop::open(network, kind).await, kind).await;
            print("The image is there, and the link is good", shop.restart().await);
            print("The link falls during the download, for 30 s", shop.cut_during_download().await);
            print("For 45 s, with a power cut", shop.reboot_during_download().await);
            print("Three releases are missed; then 2 s of link, and 25 s without", shop.missed_releases().await);
            print("The link falls for 30 s as the old pod stops", shop.cut_during_swap().await);
            print("The image does not exist; undo after 20 s", shop.undo_flawed("-no-image").await);
            print("A Secret is missing; undo after 20 s", shop.undo_flawed("-no-secret").await);
            print("Version 2 is broken, and the link falls for 45 s before the undo", shop.broken_version().await);
            print("kube-proxy and DNS are updated, through 45 s offline with a power cut", shop.update_addons().await);
        });
    }
}
