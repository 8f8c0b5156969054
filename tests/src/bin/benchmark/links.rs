//! Bad links, beside a client that talks straight to the apiserver over the same.

use std::time::{Duration, Instant};

use holdfast_tests::api::Api;
use holdfast_tests::edge::Edge;
use holdfast_tests::objects::{CONFIGMAPS, configmap, rule};
use holdfast_tests::relay::{Mode, Relay};
use holdfast_tests::world::access;
use holdfast_tests::{World, until};
use serde_json::json;

use crate::report::{bytes, row, table, time, timed};
use crate::requests::Requests;
use crate::workload::{self, DEPLOYMENTS};

const OBJECTS: usize = 10_000;
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/default/leases";
pub const SLOW: Mode = Mode::Slow { bits_per_second: 64_000, round_trip: Duration::from_millis(600) };
pub const FAR: Mode = Mode::Slow { bits_per_second: 10_000_000, round_trip: Duration::from_secs(2) };
const PLAIN: Mode = Mode::Slow { bits_per_second: 1_000_000, round_trip: Duration::from_millis(50) };
const UP_FOR: Duration = Duration::from_secs(4);
const DOWN_FOR: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(420);

#[derive(Clone, Copy)]
pub enum Link {
    Steady(Mode),
    Falling,
}

impl Link {
    pub async fn play(self, relay: &Relay) -> ! {
        if let Self::Steady(mode) = self {
            relay.set(mode);
            std::future::pending::<()>().await;
        }
        loop {
            for (mode, length) in [(PLAIN, UP_FOR), (Mode::Cut, DOWN_FOR)] {
                relay.set(mode);
                tokio::time::sleep(length).await;
            }
        }
    }
}

#[derive(Default)]
pub struct Renewals {
    /// Of those that got through.
    slowest: Duration,
    failed: usize,
}

impl std::fmt::Display for Renewals {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}; {} failed", time(self.slowest), self.failed)
    }
}

/// Renews a lease each second, for ever.
pub async fn renew(world: &World, api: &Api, Renewals { slowest, failed }: &mut Renewals) -> ! {
    let name = format!("lease-{}", fastrand::u32(..));
    world.admin.post(LEASES, &json!({ "metadata": { "name": name } })).await.ok();
    let path = format!("{LEASES}/{name}");
    loop {
        let mut lease = world.admin.get(&path).await.ok();
        lease["spec"]["holderIdentity"] = fastrand::u32(..).to_string().into();
        let (answer, took) = timed(api.send(http::Method::PUT, &path, "application/json", lease.to_string())).await;
        match answer.code {
            200 => *slowest = took.max(*slowest),
            _ => *failed += 1,
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// The time until a list has come whole, the slowest renewal meanwhile, and how many connections that took.
async fn first_sync(world: &World, link: Link, relay: &Relay, lister: &Api, renewer: &Api) -> [String; 3] {
    let (start, connections, mut renewals) = (Instant::now(), relay.connections(), Renewals::default());
    let list = async {
        while lister.get(&format!("{DEPLOYMENTS}?resourceVersion=0")).await.code != 200 {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    };
    let synced = tokio::select! {
        biased;
        never = link.play(relay) => never,
        never = renew(world, renewer, &mut renewals) => never,
        synced = tokio::time::timeout(PATIENCE, list) => synced,
    };
    let took = synced.map_or_else(|_| format!("Not in {}", time(PATIENCE)), |()| time(start.elapsed()));
    [took, renewals.to_string(), (relay.connections() - connections).to_string()]
}

async fn direct(world: &World) -> (Relay, Api) {
    let relay = Relay::to(world.cluster.address).await;
    let api = Api::new(format!("https://{}", relay.address)).with_token(&world.cluster.token);
    api.get("/version").await.ok();
    (relay, api)
}

async fn compare(world: &World, name: &str, link: Link) -> Vec<String> {
    let (edge, (relay, api)) = (world.edge(name).await, direct(world).await);
    let packed = api.with_headers(&workload::packed());
    let (ours, theirs) = tokio::join!(
        first_sync(world, link, &edge.link, &edge.api, &edge.api),
        first_sync(world, link, &relay, &packed, &api)
    );
    [ours, theirs].concat()
}

/// Until the writer has its reply, and its watch the event.
async fn large_write(api: &Api, relay: &Relay, name: &str) -> String {
    let mut watch = api.watch(&format!("{CONFIGMAPS}?watch=1&fieldSelector=metadata.name={name}")).await;
    let mut object = configmap(name, json!({}));
    let mut random = fastrand::Rng::with_seed(1);
    object["data"]["of"] = (0..150_000).map(|_| random.alphanumeric()).collect::<String>().into();
    relay.set(SLOW);
    let before = relay.bytes();
    let ((reply, _), took) = timed(futures::future::join(api.post(CONFIGMAPS, &object), watch.next())).await;
    reply.expect(201);
    format!("{}; {}", time(took), bytes(relay.bytes() - before))
}

async fn reconnect(world: &World, edge: &Edge, scopes: usize) -> [String; 2] {
    for number in 0..scopes {
        edge.api.get(&format!("{CONFIGMAPS}/small-{number}")).await.ok();
    }
    edge.cut().await;
    let (before, requests) = (edge.link.bytes(), Requests::so_far(&world.admin).await);
    edge.link.set(Mode::Up);
    let are_live = async || {
        let metric = async |name| edge.api.metric(name, &[]).await;
        metric("holdfast_edge_link_up").await == 1.0 && metric("holdfast_edge_replica_age_seconds").await == 0.0
    };
    tokio::time::sleep(Duration::from_secs(3)).await;
    until("all are live", are_live).await;
    [bytes(edge.link.bytes() - before), (Requests::so_far(&world.admin).await - requests).all.to_string()]
}

pub async fn measure() {
    let rules =
        [rule("apps", "deployments", "*"), rule("", "configmaps", "*"), rule("coordination.k8s.io", "leases", "*")];
    let world = World::with(&access(&rules), &[]).await;
    workload::fill(&world.admin, CONFIGMAPS, 0..1000, |number| configmap(&format!("small-{number}"), json!({}))).await;
    let many = world.edge("many").await;
    table(&["A reconnect", "On the link", "Requests to the apiserver"]);
    for scopes in [10, 1000] {
        row(&format!("With {scopes} scopes"), &reconnect(&world, &many, scopes).await);
    }
    drop(many);

    workload::create(&world.admin, 0..OBJECTS).await;
    let (writer, (relay, api)) = (world.edge("writer").await, direct(&world).await);
    // These wait for their links, so they can run side by side.
    let (slow, far, falling, ours, theirs) = tokio::join!(
        compare(&world, "slow", Link::Steady(SLOW)),
        compare(&world, "far", Link::Steady(FAR)),
        compare(&world, "falling", Link::Falling),
        large_write(&writer.api, &writer.link, "ours"),
        large_write(&api, &relay, "theirs"),
    );
    let columns =
        ["First sync", "Slowest lease", "New connections", "Direct: list", "Slowest lease", "New connections"];
    table(&[&[&*format!("{OBJECTS} objects")][..], &columns].concat());
    row("64 kbit/s, 600 ms", &slow);
    row("10 Mbit/s, 2 s", &far);
    row("1 Mbit/s, cut for 1 s in every 5", &falling);
    table(&["At 64 kbit/s", "Holdfast", "Direct"]);
    row("Creating a watched object of 150 KB", &[ours, theirs]);
}
