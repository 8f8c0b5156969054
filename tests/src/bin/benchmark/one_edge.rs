//! What one edge costs, beside a client that talks straight to the apiserver.

use std::time::{Duration, Instant};

use holdfast_tests::api::Api;
use holdfast_tests::objects::configmap;
use holdfast_tests::process::program;
use holdfast_tests::relay::Relay;
use holdfast_tests::{World, until};
use serde_json::json;

use crate::report::{bytes, row, table, time};
use crate::workload::{self, DEPLOYMENTS};

const OBJECTS: usize = 1000;
const UPDATES: usize = 300;
/// That between two checks of access, by default. So the window holds exactly one.
const RECHECK_INTERVAL: Duration = Duration::from_secs(513);

async fn cost(link: &Relay, work: impl Future) -> String {
    let before = link.bytes();
    work.await;
    bytes(link.bytes() - before)
}

pub async fn measure() {
    let mut world = workload::world().await;
    let admin = &world.admin.clone();
    workload::create(admin, 0..OBJECTS).await;
    let uplink = Relay::to(world.cluster.address).await;
    let mut direct = admin.clone();
    direct.base = format!("https://{}", uplink.address);
    let packed = direct.with_headers(&workload::packed());
    direct.get("/version").await.ok();
    let list = async |api: &Api| assert!(api.get(DEPLOYMENTS).await.is_fresh());
    let mut edge = world.edge("a").await;
    let idle_memory = edge.process.figure("status", "RssAnon");
    let none = String::new;

    table(&["One edge", "Holdfast", "Baseline"]);
    row("One object as JSON", &[none(), bytes(admin.get(&workload::path(0)).await.body.len() as u64)]);
    for name in ["First sync", "The same list again"] {
        row(name, &[cost(&edge.link, list(&edge.api)).await, cost(&uplink, list(&packed)).await]);
    }
    let watch = workload::watch_from_now(&direct).await;
    let before = uplink.bytes();
    let updates = workload::updates(admin, &edge, watch, UPDATES).await;
    row("One update", &[bytes(updates.link_bytes), bytes((uplink.bytes() - before) / UPDATES as u64)]);
    row("Delay of an update behind a direct watch", &[time(updates.delay), none()]);
    row("Written to disk for one update", &[bytes(updates.disk_bytes), none()]);

    let mut watch = workload::watch_from_now(&edge.api).await;
    edge.cut().await;
    for number in 0..10 {
        workload::update(admin, &workload::path(number * 97)).await;
    }
    world.cloud.restart().await;
    let catch_up = async {
        edge.reconnect().await;
        for _ in 0..10 {
            assert!(watch.next_line().await.starts_with("MODIFIED"));
        }
    };
    row("Reconnect to a restarted cloud, 10 objects changed", &[cost(&edge.link, catch_up).await, none()]);

    edge.cut().await;
    let lists = [workload::list_time(&edge.api, 21).await, workload::list_time(admin, 21).await];
    row("Offline list of all", &lists.map(time));
    let gets = [workload::get_time(&edge.api, OBJECTS).await, workload::get_time(admin, OBJECTS).await];
    row("Offline get", &gets.map(time));
    row("Anonymous memory, idle", &[bytes(idle_memory), none()]);
    row("Anonymous memory after the run", &[bytes(edge.process.figure("status", "RssAnon")), none()]);
    row("Peak resident memory", &[bytes(edge.process.figure("status", "VmHWM")), none()]);
    row("Process start to first offline read", &[time(workload::start_time(&mut edge).await), none()]);
    row("Binary, stripped", &[bytes(program("holdfast-edge").metadata().unwrap().len()), none()]);

    edge.reconnect().await;
    list(&edge.api).await;
    workload::updates(admin, &edge, workload::watch_from_now(admin).await, UPDATES).await;
    let before = edge.process.figure("status", "RssAnon");
    let mut watchers = Vec::new();
    for _ in 0..200 {
        let mut watch = workload::watch_from_now(&edge.api).await;
        watchers.push(tokio::spawn(async move {
            for _ in 0..UPDATES {
                watch.next().await.unwrap();
            }
            watch
        }));
    }
    let updates = workload::updates(admin, &edge, workload::watch_from_now(admin).await, UPDATES).await;
    let open = futures::future::try_join_all(watchers).await.unwrap();
    row("With 200 watchers: one update on the link", &[bytes(updates.link_bytes), none()]);
    row("With 200 watchers: one update on disk", &[bytes(updates.disk_bytes), none()]);
    let each = edge.process.figure("status", "RssAnon").saturating_sub(before) / 200;
    row("With 200 watchers: memory for each", &[bytes(each), none()]);
    row("With 200 watchers: peak resident memory", &[bytes(edge.process.figure("status", "VmHWM")), none()]);

    drop(open);
    let (written, took) = workload::stream(admin, &edge, OBJECTS).await;
    row(&format!("Written for {OBJECTS} updates in {}", time(took)), &[bytes(written), none()]);
    row(
        &format!("Written for {OBJECTS} updates in a second"),
        &[bytes(workload::burst(admin, &edge, OBJECTS).await), none()],
    );
    let steady = workload::updates(admin, &edge, workload::watch_from_now(admin).await, OBJECTS).await;
    row("Written for one update, once the log is full", &[bytes(steady.disk_bytes), none()]);
}

pub struct Idle {
    bytes: u64,
    metered_bytes: u64,
    longest_rest: Duration,
    disk_bytes: u64,
}

pub async fn idle() -> Idle {
    let world = World::start().await;
    let path = |number| format!("/api/v1/namespaces/n{number}/configmaps");
    for number in 0..20 {
        world.cluster.create_namespace(&format!("n{number}")).await;
        world.admin.post(&path(number), &configmap("one", json!({}))).await.ok();
    }
    let edge = world.edge("idle").await;
    let connected = Instant::now();
    for number in 0..20 {
        until("it is followed", async || edge.api.get(&path(number)).await.is_fresh()).await;
    }
    let written = || edge.process.figure("io", "write_bytes");
    let (link, metered, disk) = (edge.link.bytes(), edge.link.metered_bytes(), written());
    let (mut last, mut longest_rest) = ((disk, Instant::now()), Duration::ZERO);
    while connected.elapsed() < RECHECK_INTERVAL {
        tokio::time::sleep(Duration::from_secs(1)).await;
        longest_rest = longest_rest.max(last.1.elapsed());
        if written() != last.0 {
            last = (written(), Instant::now());
        }
    }
    let metered_bytes = edge.link.metered_bytes() - metered;
    Idle { bytes: edge.link.bytes() - link, metered_bytes, longest_rest, disk_bytes: written() - disk }
}

impl Idle {
    pub fn report(self) {
        let a_day = |count| bytes(count * 86_400 / RECHECK_INTERVAL.as_secs());
        table(&["Idle, with 20 subscriptions", "Holdfast"]);
        row("On the link, a day", &[a_day(self.bytes)]);
        row("The same, with TCP/IP headers", &[a_day(self.metered_bytes)]);
        row("Written to disk, a day", &[a_day(self.disk_bytes)]);
        row("Longest time without a write, in 9 minutes", &[time(self.longest_rest)]);
    }
}
