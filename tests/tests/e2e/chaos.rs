//! The simulation's checks, with the real programs: two cloud replicas and three edges under random faults.
//!
//! `HOLDFAST_CHAOS_SECONDS` sets the length, and `HOLDFAST_SEED` the faults.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use fastrand::Rng;
use holdfast_tests::World;
use holdfast_tests::api::{Api, Identities, Watch, identities, version};
use holdfast_tests::cloud::Cloud;
use holdfast_tests::edge::Edge;
use holdfast_tests::objects::{CONFIGMAPS, configmap, labels};
use holdfast_tests::relay::Mode;
use nix::sys::signal::Signal;
use parking_lot::Mutex;
use serde_json::{Value, json};

const QUERIES: [&str; 3] = ["labelSelector=k=1", "labelSelector=k!=2", ""];

/// What a client held or was told, and the version that it claims to be true at.
struct Claim {
    query: &'static str,
    version: u64,
    objects: Identities,
    /// The last write that had been acknowledged before a read that must see it.
    fresh_as: u64,
}

#[derive(Default)]
struct Record {
    stop: AtomicBool,
    written: AtomicU64,
    claims: Mutex<Vec<Claim>>,
}

impl Record {
    fn goes_on(&self) -> bool {
        !self.stop.load(Ordering::SeqCst)
    }
}

/// Paces a loop; nothing is waited for.
async fn pace(random: &mut Rng, most_ms: u64) {
    tokio::time::sleep(Duration::from_millis(random.u64(..most_ms))).await;
}

async fn write(admin: &Api, record: &Record, mut random: Rng) {
    while record.goes_on() {
        let (name, label) = (format!("n{}", random.u8(..8)), json!({ "k": random.u8(..3).to_string() }));
        let answer = match random.u8(..4) {
            0 => admin.delete(&format!("{CONFIGMAPS}/{name}")).await,
            1 => admin.post(CONFIGMAPS, &configmap(&name, label)).await,
            _ => admin.patch(&format!("{CONFIGMAPS}/{name}"), &labels(label)).await,
        };
        if answer.json()["kind"] == "ConfigMap" {
            record.written.fetch_max(version(&answer.json()), Ordering::SeqCst);
        }
        pace(&mut random, 30).await;
    }
}

async fn read(api: Api, record: &Record, mut random: Rng) {
    let mut latest = BTreeMap::new();
    while record.goes_on() {
        let (query, consistent) = (QUERIES[random.usize(..2)], random.bool());
        let written = record.written.load(Ordering::SeqCst);
        let answer =
            api.get(&format!("{CONFIGMAPS}?{query}&resourceVersion={}", if consistent { "" } else { "0" })).await;
        if answer.code == 200 {
            let list = answer.json();
            let earlier = latest.insert((query, consistent), version(&list));
            assert!(earlier <= Some(version(&list)), "backwards: {earlier:?}, then {list}");
            let fresh_as = if consistent && answer.is_fresh() { written } else { 0 };
            record.claims.lock().push(Claim {
                query,
                version: version(&list),
                objects: identities(list["items"].as_array().unwrap()),
                fresh_as,
            });
        } else {
            assert!(matches!(answer.code, 0 | 503), "{answer:?}");
        }
        pace(&mut random, 40).await;
    }
}

/// Lists and watches as an informer does, until it holds `goal`.
async fn inform(api: Api, query: &'static str, record: &Record, goal: &Mutex<Option<Vec<Value>>>) {
    let (mut held, mut at, mut random) = (Identities::new(), 0, Rng::with_seed(0));
    let is_done = |held: &Identities| goal.lock().as_ref().is_some_and(|items| *held == select(items.iter(), query));
    while !is_done(&held) {
        pace(&mut random, 50).await;
        if at == 0 {
            let answer = api.get(&format!("{CONFIGMAPS}?{query}&resourceVersion=0")).await;
            if answer.code == 200 {
                (held, at) = (identities(answer.json()["items"].as_array().unwrap()), version(&answer.json()));
            }
            continue;
        }
        let path = format!("{CONFIGMAPS}?{query}&watch=1&allowWatchBookmarks=1&timeoutSeconds=1&resourceVersion={at}");
        let Ok(mut watch) = Watch::try_open(api.request(http::Method::GET, &path)).await else { continue };
        watch.seen = held;
        while let Some(event) = watch.next().await {
            if event["type"] == "ERROR" {
                at = 0;
                break;
            }
            assert!(version(&event["object"]) >= at, "out of order after {at}: {event}");
            at = version(&event["object"]);
            if event["type"] == "BOOKMARK" {
                record.claims.lock().push(Claim { query, version: at, objects: watch.seen.clone(), fresh_as: 0 });
            }
        }
        held = watch.seen;
    }
}

fn select<'a>(objects: impl Iterator<Item = &'a Value>, query: &str) -> Identities {
    let selects = |object: &&Value| match QUERIES.iter().position(|it| *it == query) {
        Some(0) => object["metadata"]["labels"]["k"] == "1",
        Some(1) => object["metadata"]["labels"]["k"] != "2",
        _ => true,
    };
    identities(&objects.filter(selects).cloned().collect::<Vec<_>>())
}

async fn disturb(edges: &mut [Edge], clouds: &mut [&mut Cloud], mut random: Rng, until: Instant) {
    while Instant::now() < until {
        let (edge, cloud) = (&mut edges[random.usize(..3)], &mut *clouds[random.usize(..2)]);
        match random.u8(..12) {
            0 | 1 => edge.restart().await,
            2 => cloud.restart().await,
            3 => edge.link.set(Mode::Silent(None)),
            4 => edge.link.set(Mode::Slow { bits_per_second: 256_000, round_trip: Duration::from_millis(200) }),
            5 | 6 => {
                edge.link.retarget(cloud.address);
                edge.link.set(Mode::Cut);
            }
            // The replica then lags behind the other.
            7 => {
                cloud.process.signal(Signal::SIGSTOP);
                pace(&mut random, 1000).await;
                cloud.process.signal(Signal::SIGCONT);
            }
            _ => edges.iter().for_each(|edge| edge.link.set(Mode::Up)),
        }
        pace(&mut random, 600).await;
    }
    edges.iter().for_each(|edge| edge.link.set(Mode::Up));
}

#[tokio::test]
async fn the_promises_hold_under_random_faults() {
    let variable = |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let (mut random, length) =
        (Rng::with_seed(variable("HOLDFAST_SEED", 1)), Duration::from_secs(variable("HOLDFAST_CHAOS_SECONDS", 25)));
    let mut world = World::start().await;
    let mut second = Cloud::start(&world.cluster, &world.admin.base, &[]).await;
    let mut edges = [world.edge("a").await, world.edge("b").await, world.edge("c").await];
    let (admin, record, goal) = (world.admin.clone(), Record::default(), Mutex::new(None));
    let start = version(&admin.get(CONFIGMAPS).await.ok());

    let readers: Vec<_> = edges.iter().map(|edge| read(edge.api.clone(), &record, random.fork())).collect();
    let informers: Vec<_> =
        edges.iter().zip(QUERIES).map(|(edge, query)| inform(edge.api.clone(), query, &record, &goal)).collect();
    let mut history = BTreeMap::from([(start, BTreeMap::<String, Value>::new())]);
    let mut truth = admin.watch(&format!("{CONFIGMAPS}?watch=1&timeoutSeconds=86400&resourceVersion={start}")).await;
    let chronicle = async {
        while !truth.seen.contains_key("last") {
            let event = truth.next().await.unwrap();
            let (object, mut state) = (&event["object"], history.values().last().unwrap().clone());
            state.insert(holdfast_tests::api::name(object).into(), json!({ "metadata": object["metadata"] }));
            state.retain(|name, _| truth.seen.contains_key(name));
            history.insert(version(object), state);
        }
    };
    let storm = async {
        let (writes, faults) = (random.fork(), random.fork());
        let faults = async {
            disturb(&mut edges, &mut [&mut world.cloud, &mut second], faults, Instant::now() + length).await;
            record.stop.store(true, Ordering::SeqCst);
        };
        tokio::join!(write(&admin, &record, writes), futures::future::join_all(readers), faults);
        admin.post(CONFIGMAPS, &configmap("last", json!({ "k": "1" }))).await.ok();
        *goal.lock() = Some(admin.items(CONFIGMAPS).await);
    };
    let converge = tokio::time::timeout(length + Duration::from_secs(120), futures::future::join_all(informers));
    tokio::join!(storm, converge, chronicle).1.expect("the watchers converge");
    for edge in &edges {
        world.converged(edge, CONFIGMAPS).await;
    }

    let claims = record.claims.lock();
    for Claim { query, version, objects, fresh_as } in claims.iter() {
        let at = |version: u64| select(history.range(..=version.max(start)).last().unwrap().1.values(), query);
        assert_eq!(*objects, at(*version), "wrong answer to {query:?} at {version}");
        assert!(
            version >= fresh_as || history.range(fresh_as..).any(|(later, _)| at(*later) == *objects),
            "stale: {version} after {fresh_as}"
        );
    }
    assert!(claims.iter().filter(|claim| claim.fresh_as > 0).count() > 20 && history.len() > 100);
}
