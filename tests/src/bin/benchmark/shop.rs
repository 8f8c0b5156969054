//! The shop's scenarios, behind an edge and without Holdfast.

use holdfast_tests::node::in_private_network;
use holdfast_tests::node::shop::{Delay, Kind, PATIENCE, Shop, Tally};

use crate::report::{median, row, table, time};

fn lost(Tally { lost, tried }: Tally) -> String {
    format!("{lost} of {tried}")
}

fn delay(delay: Delay) -> String {
    delay.map_or(format!("Not in {} s", PATIENCE.as_secs()), time)
}

async fn outcomes(mut shop: Shop) -> Vec<(&'static str, String)> {
    let mut rows = vec![("Sales lost in an outage and its end", lost(shop.outage().await))];
    rows.push(("Sales lost when the link returns for a second", lost(shop.flicker().await)));
    shop.restore_link().await;

    shop.cut_link();
    rows.push(("Offline, a pod that fails its probe loses its traffic", delay(shop.fail_probe().await)));
    shop.pass_probe().await;
    shop.restore_link().await;
    rows.push(("A pod that turns ready offline gets traffic", delay(shop.turn_ready_offline().await)));
    let answer = shop.read_api("https://kubernetes.default.svc", "configmaps").await;
    rows.push((
        "Offline, a pod reads `kubernetes.default.svc`",
        if answer.contains("colour") { "Yes" } else { "No" }.into(),
    ));

    let mut offline = Vec::new();
    while offline.len() < 5 && !offline.contains(&None) {
        offline.push(shop.reboot().await.map(|it| it.after_power_on));
    }
    rows.push(("Power-on to the first sale, offline", delay(median(offline))));
    shop.restore_link().await;
    let mut online = Vec::new();
    for _ in 0..5 {
        online.push(shop.reboot().await.map(|it| it.after_power_on));
    }
    rows.push(("Power-on to the first sale, online", delay(median(online))));
    rows
}

pub fn measure() {
    let [ours, theirs] = [Kind::WithHoldfast, Kind::Direct].map(|kind| {
        let mut rows = Vec::new();
        in_private_network(async |network| {
            let shop = Shop::open(network, kind).await;
            // What a pod is to read offline, it must have read before.
            shop.read_api("https://kubernetes.default.svc", "configmaps").await;
            rows = outcomes(shop).await;
        });
        rows
    });
    table(&["The shop", "Holdfast", "Baseline"]);
    for ((name, ours), (_, theirs)) in ours.into_iter().zip(theirs) {
        row(name, &[ours, theirs]);
    }
}
