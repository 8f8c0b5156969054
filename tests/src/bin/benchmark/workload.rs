//! The Deployments, and what is measured on them at more than one size.

use std::ops::Range;
use std::time::{Duration, Instant};

use futures::StreamExt;
use holdfast_tests::World;
use holdfast_tests::api::{Api, Watch, version};
use holdfast_tests::edge::Edge;
use holdfast_tests::objects::{labels, random_hex, rule};
use holdfast_tests::relay::{Direction, Mode};
use holdfast_tests::world::access;
use serde_json::{Value, json};

use crate::report::{median, typical};

pub const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/default/deployments";

pub async fn world() -> World {
    World::with(&access(&[rule("apps", "deployments", "get list watch")]), &[]).await
}

/// The headers with which a list takes the fewest bytes.
pub fn packed() -> [(&'static str, String); 2] {
    [("accept", "application/vnd.kubernetes.protobuf".into()), ("accept-encoding", "gzip".into())]
}

pub fn path(number: usize) -> String {
    format!("{DEPLOYMENTS}/app-{number:06}")
}

fn deployment(number: usize) -> Value {
    let name = format!("app-{number:06}");
    let random = random_hex(&mut fastrand::Rng::with_seed(number as u64), 64);
    let variables: Vec<_> = (0..8)
        .map(|index| json!({ "name": format!("SETTING_{index}"), "value": random[index * 16..][..16] }))
        .collect();
    let container = json!({
        "name": "main",
        "image": "example.com/shop/till:1.2.3",
        "env": variables,
        "ports": [{ "name": "http", "containerPort": 8080 }],
        "resources": { "requests": { "cpu": "100m", "memory": "64Mi" }, "limits": { "memory": "128Mi" } },
    });
    let labels = json!({ "app": name, "tier": "edge" });
    json!({
        "metadata": { "name": name, "labels": { "app": name, "round": "0" }, "annotations": { "example.com/hash": random } },
        "spec": {
            "selector": { "matchLabels": labels },
            "template": { "metadata": { "labels": labels }, "spec": { "containers": [container] } },
        },
    })
}

/// Creates an object for each number.
pub async fn fill(admin: &Api, path: &str, numbers: Range<usize>, object: impl Fn(usize) -> Value) {
    let create = async |number| _ = admin.post(path, &object(number)).await.expect(201);
    futures::stream::iter(numbers).for_each_concurrent(16, create).await;
}

pub async fn create(admin: &Api, numbers: Range<usize>) {
    fill(admin, DEPLOYMENTS, numbers, deployment).await;
}

/// Changes one label, and gives the new version.
pub async fn update(admin: &Api, path: &str) -> u64 {
    version(&admin.patch(path, &labels(json!({ "round": fastrand::u32(100_000..1_000_000).to_string() }))).await.ok())
}

pub async fn watch_from_now(api: &Api) -> Watch {
    let from = version(&api.get(&format!("{DEPLOYMENTS}?limit=1")).await.ok());
    api.watch(&format!("{DEPLOYMENTS}?watch=1&resourceVersion={from}")).await
}

pub struct Updates {
    pub link_bytes: u64,
    pub disk_bytes: u64,
    /// How much later than a watch at the apiserver one at the edge has the event.
    pub delay: Duration,
}

/// What one update costs, out of many. `direct` is a watch at the apiserver.
pub async fn updates(admin: &Api, edge: &Edge, mut direct: Watch, count: usize) -> Updates {
    let mut ours = watch_from_now(&edge.api).await;
    let (link, disk) = (edge.link.bytes(), edge.process.figure("io", "write_bytes"));
    let arrival = async |watch: &mut Watch| watch.next().await.map(|_| Instant::now()).unwrap();
    let mut delays = Vec::new();
    for number in 0..count {
        let path = path(number);
        let (_, direct, ours) = tokio::join!(update(admin, &path), arrival(&mut direct), arrival(&mut ours));
        delays.push(ours.saturating_duration_since(direct));
    }
    Updates {
        link_bytes: (edge.link.bytes() - link) / count as u64,
        disk_bytes: (edge.process.figure("io", "write_bytes") - disk) / count as u64,
        delay: median(delays),
    }
}

/// What the edge writes when `count` updates reach it within a second. The apiserver takes longer over them, so the link
/// holds them back meanwhile.
pub async fn burst(admin: &Api, edge: &Edge, count: usize) -> u64 {
    let mut watch = watch_from_now(&edge.api).await;
    edge.link.set(Mode::Silent(Some(Direction::ToClient)));
    futures::stream::iter(0..count)
        .for_each_concurrent(16, async |number| _ = update(admin, &path(number)).await)
        .await;
    let before = edge.process.figure("io", "write_bytes");
    edge.link.set(Mode::Slow { bits_per_second: 1_400_000, round_trip: Duration::ZERO });
    for _ in 0..count {
        watch.next().await.unwrap();
    }
    edge.link.set(Mode::Up);
    edge.process.figure("io", "write_bytes") - before
}

/// The same, with the updates as fast as the apiserver takes them. Also gives how long they took.
pub async fn stream(admin: &Api, edge: &Edge, count: usize) -> (u64, Duration) {
    let mut watch = watch_from_now(&edge.api).await;
    let (before, start) = (edge.process.figure("io", "write_bytes"), Instant::now());
    futures::stream::iter(0..count)
        .for_each_concurrent(16, async |number| _ = update(admin, &path(number)).await)
        .await;
    for _ in 0..count {
        watch.next().await.unwrap();
    }
    (edge.process.figure("io", "write_bytes") - before, start.elapsed())
}

pub async fn list_time(api: &Api, runs: usize) -> Duration {
    typical(runs, async |_| assert_eq!(api.get(DEPLOYMENTS).await.code, 200)).await
}

pub async fn get_time(api: &Api, objects: usize) -> Duration {
    typical(500, async |run| assert_eq!(api.get(&path(run * 7919 % objects)).await.code, 200)).await
}

/// From the start of the process, after `kill -9`, to the answer to a get.
pub async fn start_time(edge: &mut Edge) -> Duration {
    let mut samples = Vec::new();
    for _ in 0..9 {
        edge.process.kill();
        let start = Instant::now();
        edge.process = edge.setup.spawn(edge.link.address);
        while edge.api.get(&path(0)).await.code != 200 {
            assert!(start.elapsed() < Duration::from_secs(60), "the edge does not serve");
        }
        samples.push(start.elapsed());
    }
    median(samples)
}
