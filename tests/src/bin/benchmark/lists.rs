//! What a consistent list of an unchanged scope costs the control plane, through an edge and directly.

use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::future::join_all;
use holdfast_proto::api::scope::{Resource, Scope};
use holdfast_proto::wire::{Application, Barrier, Body, ReplicaState, Verb};
use holdfast_tests::api::Api;
use holdfast_tests::objects::{CONFIGMAPS, configmap};
use holdfast_tests::raw::{Identity, RawEdge, application};
use holdfast_tests::{World, until};
use serde_json::json;

use crate::enrolment::{Role, enrol};
use crate::report::{median, row, table, time, timed};
use crate::requests::Requests;
use crate::workload::{fill, update};

const SIZES: [usize; 2] = [1000, 10_000];
const RUNS: usize = 21;
const CROWD: usize = 1000;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Cluster {
    Quiet,
    /// Another resource is written before each list.
    Busy,
}

async fn prepare(world: &World, cluster: Cluster) {
    if cluster == Cluster::Busy {
        update(&world.admin, "/api/v1/namespaces/default").await;
    }
    // The apiserver asks etcd for its progress ten times a second at most, which is not what is measured.
    tokio::time::sleep(Duration::from_millis(150)).await;
}

/// The delay, and the control plane's processor time.
async fn cost(world: &World, api: &Api, path: &str, cluster: Cluster) -> [String; 2] {
    let (mut delays, mut work) = (Vec::new(), Vec::new());
    for _ in 0..RUNS {
        prepare(world, cluster).await;
        let before = world.cluster.processor_time();
        let (answer, delay) = timed(api.get(path)).await;
        work.push(world.cluster.processor_time().saturating_sub(before));
        delays.push(delay);
        assert!(answer.is_fresh());
    }
    [delays, work].map(|samples| time(median(samples)))
}

/// Follows the scope, and gives what an edge would then hold. It keeps no object.
async fn follow(world: &World, identity: &Identity, scope: &Scope, held: ReplicaState) -> (RawEdge, ReplicaState) {
    let mut edge = identity.welcomed(world.cloud.address).await;
    edge.sender.post(1, Body::Application(Application { held: Some(held), ..application(scope, Verb::List) }));
    loop {
        if let (_, Body::Commit(commit)) = edge.next().await.unwrap() {
            let kinds = commit.kinds.map_or(held.kinds, |kinds| kinds.digest());
            return (edge, ReplicaState { version: commit.version, digest: commit.digest, count: 1, kinds, ..held });
        }
    }
}

async fn crowd(world: &World) {
    let scope = &Scope::all(Resource::new("", "v1", "configmaps"), Some("default"));
    let names: Vec<_> = (0..CROWD).map(|number| format!("edge-{number}")).collect();
    let identities = enrol(world, &names, Role::Edge).await;
    let (first, held) = follow(world, &identities[0], scope, ReplicaState::default()).await;
    let others = futures::stream::iter(&identities[1..]).map(async |it| follow(world, it, scope, held).await.0);
    let mut edges: Vec<_> = others.buffered(64).collect().await;
    edges.push(first);

    table(&[&format!("{CROWD} edges at once"), "Reads of state", "Reviews", "The slowest"]);
    for (stream, cluster) in [(3, Cluster::Quiet), (5, Cluster::Busy)] {
        prepare(world, cluster).await;
        let (before, start) = (Requests::so_far(&world.admin).await, Instant::now());
        let pass = async |edge: &mut RawEdge| {
            let barrier =
                Barrier { application: 1, scope: Some(scope.into()), verb: Verb::List.into(), ..Barrier::default() };
            edge.sender.post(stream, Body::Barrier(barrier));
            assert!(matches!(edge.next().await, Some((_, Body::Passed(_)))));
        };
        join_all(edges.iter_mut().map(pass)).await;
        let (slowest, made) = (start.elapsed(), Requests::so_far(&world.admin).await - before);
        row(&format!("{cluster:?}"), &[made.configmap_lists.to_string(), made.reviews.to_string(), time(slowest)]);
    }
}

pub async fn measure() {
    let world = World::start().await;
    let (edge, mut created) = (world.edge("a").await, 0);
    table(&["A consistent list", "Delay", "Control plane", "Direct: delay", "Direct: control plane"]);
    for size in SIZES {
        fill(&world.admin, CONFIGMAPS, created..size, |number| configmap(&format!("map-{number}"), json!({}))).await;
        created = size;
        until("the edge has them", async || edge.api.get(CONFIGMAPS).await.is_fresh()).await;
        for (query, cluster) in ["", "?limit=1"].into_iter().flat_map(|it| [(it, Cluster::Quiet), (it, Cluster::Busy)])
        {
            let path = format!("{CONFIGMAPS}{query}");
            let cells =
                [cost(&world, &edge.api, &path, cluster).await, cost(&world, &world.admin, &path, cluster).await];
            row(&format!("{size}{query}, {cluster:?}"), &cells.concat());
        }
    }
    crowd(&world).await;
}
