//! How the costs of one edge grow with the number of objects.

use std::time::Duration;

use holdfast_tests::api::Api;
use holdfast_tests::edge::Edge;
use holdfast_tests::within;

use crate::report::{bytes, row, table, time, timed};
use crate::workload::{self, DEPLOYMENTS};

/// As kubectl lists.
async fn page_through(api: &Api) {
    let mut next = Some(String::new());
    while let Some(token) = next {
        let page = api.get(&format!("{DEPLOYMENTS}?limit=500&continue={token}")).await;
        assert_eq!(page.code, 200);
        next = holdfast_proto::api::json::scalar(&page.body, "metadata.continue");
    }
}

/// Up to the end of the list that has asked for it.
async fn first_sync(edge: &Edge) -> Duration {
    let is_synced = async || edge.api.get(&format!("{DEPLOYMENTS}?resourceVersion=0")).await.code == 200;
    timed(within(Duration::from_secs(900), "the edge has synced", is_synced)).await.1
}

pub async fn measure(sizes: &[usize]) {
    let mut world = workload::world().await;
    let mut created = 0;
    table(&[
        "Objects",
        "First sync",
        "Its time",
        "With the informer running",
        "A direct list",
        "Offline list",
        "In pages",
        "Offline get",
        "One update",
        "Its delay",
        "Start",
        "Peak memory",
    ]);
    for &size in sizes {
        workload::create(&world.admin, created..size).await;
        created = size;
        let direct = workload::list_time(&world.admin, 3).await;
        // So that the informer's start is part of each first sync.
        world.cloud.restart().await;
        let mut edge = world.edge(&format!("edge-{size}")).await;
        let before = edge.link.bytes();
        let sync_time = first_sync(&edge).await;
        let sync_bytes = edge.link.bytes() - before;
        let second_time = first_sync(&world.edge(&format!("second-{size}")).await).await;
        let updates = workload::updates(&world.admin, &edge, workload::watch_from_now(&world.admin).await, 200).await;
        edge.cut().await;
        let (list, pages) = (workload::list_time(&edge.api, 3).await, timed(page_through(&edge.api)).await.1);
        let get = workload::get_time(&edge.api, size).await;
        let peak = edge.process.figure("status", "VmHWM");
        let start = workload::start_time(&mut edge).await;
        let cells = [
            bytes(sync_bytes),
            time(sync_time),
            time(second_time),
            time(direct),
            time(list),
            time(pages),
            time(get),
            bytes(updates.link_bytes),
            time(updates.delay),
            time(start),
            bytes(peak),
        ];
        row(&size.to_string(), &cells);
    }
}
