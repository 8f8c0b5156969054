//! What a fleet costs a cloud replica and the apiserver.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use holdfast_proto::api::scope::{Resource, Scope};
use holdfast_proto::sync::digest::sha256_hex;
use holdfast_proto::token::JoinToken;
use holdfast_tests::api::Api;
use holdfast_tests::cloud::{Cloud, join_token};
use holdfast_tests::objects::{CONFIGMAPS, configmap, rule};
use holdfast_tests::raw::Identity;
use holdfast_tests::{World, until};
use nix::sys::signal::Signal;
use rcgen::PublicKeyData;
use serde_json::json;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use crate::report::{bytes, median, row, table, time, timed};
use crate::simulated::{Board, Simulated};
use crate::workload::{fill, update};

const OWN: &str = "/api/v1/namespaces/own/configmaps";
const FEW: usize = 100;
/// Long enough for the edges' pauses to have stopped growing.
const OUTAGE: Duration = Duration::from_secs(60);

struct Fleet {
    world: World,
    board: Arc<Board>,
    applied: mpsc::UnboundedReceiver<Instant>,
    edges: JoinSet<()>,
    /// Of an ordinary account. The apiserver never keeps an admin waiting.
    probe_token: String,
    /// The apiserver's count of requests when the edges last had to sync.
    requests: f64,
}

fn name(number: usize) -> String {
    format!("edge-{number}")
}

impl Fleet {
    /// Makes the `EdgeNode`s as a join would have left them, and each edge's own object.
    async fn enrol(&self, numbers: Range<usize>) -> Vec<Simulated> {
        let token: JoinToken = join_token(&self.world.cluster, "spare", &[]).await.parse().unwrap();
        let keys: Vec<_> = numbers.clone().map(|_| holdfast_common::tls::generate_key().unwrap()).collect();
        let key = |number: usize| &keys[number - numbers.start];
        let edge_node = |number| {
            let spec = json!({ "key": { "sha256": sha256_hex(&key(number).subject_public_key_info()) } });
            json!({ "apiVersion": "holdfast.io/v1alpha1", "kind": "EdgeNode", "metadata": { "name": name(number) }, "spec": spec })
        };
        fill(&self.world.admin, "/apis/holdfast.io/v1alpha1/edgenodes", numbers.clone(), edge_node).await;
        fill(&self.world.admin, OWN, numbers.clone(), |number| configmap(&name(number), json!({}))).await;
        let all = |namespace| Scope::all(Resource::new("", "v1", "configmaps"), Some(namespace));
        let edge = |number| {
            let identity = Identity::new(&name(number), key(number), token.ca_hash);
            Simulated::new(number, identity, [all("default"), all("own").named(&name(number))], self.board.clone())
        };
        numbers.clone().map(edge).collect()
    }

    async fn start(&mut self, edges: Vec<Simulated>) -> [String; 3] {
        self.requests = self.world.admin.metric("apiserver_request_total", &[]).await;
        edges.into_iter().for_each(|edge| _ = self.edges.spawn(edge.run()));
        self.sync().await
    }

    /// The time until all are in sync, the apiserver's requests meanwhile, and its slowest answer to a get.
    async fn sync(&self) -> [String; 3] {
        let admin = &self.world.admin;
        let start = Instant::now();
        let (board, size) = (self.board.clone(), self.edges.len());
        let client = Api::new(admin.base.clone()).with_token(&self.probe_token);
        let probe = async move {
            let (mut slowest, mut gets) = (Duration::ZERO, 0.0);
            while board.in_sync.load(Ordering::SeqCst) < size {
                assert!(start.elapsed() < Duration::from_secs(900), "the fleet does not sync");
                let (answer, took) = timed(client.get("/api/v1/namespaces/default")).await;
                answer.ok();
                (slowest, gets) = (slowest.max(took), gets + 1.0);
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            (start.elapsed(), slowest, gets)
        };
        // On a runtime of its own, or it would measure the queue of the simulated edges' tasks.
        let apart = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(probe);
        let (took, slowest, gets) = tokio::task::spawn_blocking(apart).await.unwrap();
        [
            time(took),
            (admin.metric("apiserver_request_total", &[]).await - self.requests - gets).to_string(),
            time(slowest),
        ]
    }

    /// From sending a change to the apiserver until `count` edges have applied it.
    async fn spread(&mut self, path: &str, count: usize) -> Duration {
        let start = Instant::now();
        update(&self.world.admin, path).await;
        let mut last = start;
        for _ in 0..count {
            last = last.max(self.applied.recv().await.unwrap());
        }
        last - start
    }

    /// The time of an update for one edge, and the cloud's processor time during it.
    async fn single_update(&mut self) -> String {
        let (mut times, mut work) = (Vec::new(), Vec::new());
        for number in 0..3 * FEW {
            let before = self.world.cloud.process.processor_time();
            times.push(self.spread(&format!("{OWN}/{}", name(number % FEW)), 1).await);
            work.push(self.world.cloud.process.processor_time().saturating_sub(before));
        }
        format!("{}; {} of the cloud's processor", time(median(times)), time(median(work)))
    }

    /// Kills the first replica, and changes the cluster behind its edges' backs.
    async fn kill_cloud(&mut self) {
        self.world.cloud.process.signal(Signal::SIGSTOP);
        let version = update(&self.world.admin, &format!("{CONFIGMAPS}/shared-0")).await;
        self.board.changed_at.store(version, Ordering::SeqCst);
        self.requests = self.world.admin.metric("apiserver_request_total", &[]).await;
        self.world.cloud.process.kill();
        until("its edges have noticed", async || self.board.in_sync.load(Ordering::SeqCst) < self.edges.len()).await;
    }
}

pub async fn measure(size: usize) {
    let world = World::start().await;
    world.cluster.create_namespace("own").await;
    fill(&world.admin, CONFIGMAPS, 0..100, |number| configmap(&format!("shared-{number}"), json!({}))).await;
    let (sender, applied) = mpsc::unbounded_channel();
    let hubs = watch::Sender::new(vec![world.cloud.address]);
    let board = Arc::new(Board { hubs, in_sync: 0.into(), changed_at: 0.into(), applied: sender });
    let other_watches = world.cluster.watches("configmaps").await;
    world
        .admin
        .post("/api/v1/namespaces/default/serviceaccounts", &json!({ "metadata": { "name": "probe" } }))
        .await
        .ok();
    world.cluster.grant("probe", "system:serviceaccount:default:probe", &[rule("", "namespaces", "get")]).await;
    let probe_token = world.cluster.token("default", "probe").await;
    let mut fleet = Fleet { world, board, applied, edges: JoinSet::new(), probe_token, requests: 0.0 };
    let memory = |fleet: &Fleet| fleet.world.cloud.process.figure("status", "RssAnon");
    let each = |fleet: &Fleet| [format!("{}; {} each", bytes(memory(fleet)), bytes(memory(fleet) / size as u64))];

    table(&[&format!("A fleet of {size}"), "One cloud replica"]);
    fleet.start(fleet.enrol(0..FEW).await).await;
    row(&format!("An update for one edge among {FEW}"), &[fleet.single_update().await]);
    let first = fleet.start(fleet.enrol(FEW..size).await).await;
    row(&format!("An update for one edge among {size}"), &[fleet.single_update().await]);
    let mut times = Vec::new();
    for number in 0..5 {
        times.push(fleet.spread(&format!("{CONFIGMAPS}/shared-{number}"), size).await);
    }
    row("A shared update reaches all", &[time(median(times))]);
    row("The cloud's anonymous memory", &each(&fleet));
    let first_peak = fleet.world.cloud.process.figure("status", "VmHWM");

    fleet.kill_cloud().await;
    tokio::time::sleep(OUTAGE).await;
    fleet.world.cloud.restart().await;
    let restarted = fleet.sync().await;
    row("Its anonymous memory after a restart", &each(&fleet));
    row("Its peak resident memory", &[bytes(fleet.world.cloud.process.figure("status", "VmHWM").max(first_peak))]);
    let second = Cloud::start(&fleet.world.cluster, &fleet.world.admin.base, &[]).await;
    fleet.board.hubs.send_modify(|hubs| hubs.push(second.address));
    fleet.kill_cloud().await;
    fleet.world.cloud.restart().await;
    fleet.sync().await;
    let watches = fleet.world.cluster.watches("configmaps").await - other_watches;
    let informers = fleet.world.cloud.informers("").await + second.informers("").await;
    row("With two replicas: informers, and watches at the apiserver", &[format!("{informers} and {watches}")]);
    let moved = fleet.world.cloud.connections().await;
    fleet.board.hubs.send_replace(vec![second.address]);
    fleet.kill_cloud().await;
    let failed_over = fleet.sync().await;

    table(&["Until all are in sync", "Time", "Requests to the apiserver", "Its slowest answer to a get"]);
    row("First sync", &first);
    row("The only replica is killed, and returns a minute later", &restarted);
    row(&format!("One of two is killed, with {moved} edges"), &failed_over);
}
