//! What a fleet costs a cloud replica and the apiserver.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use holdfast_tests::api::Api;
use holdfast_tests::cloud::Cloud;
use holdfast_tests::objects::{CONFIGMAPS, configmap, rule};
use holdfast_tests::world::usual_access;
use holdfast_tests::{World, within};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::crew::{Crew, OWN, edge_name};
use crate::enrolment::EDGE_NODES;
use crate::report::{bytes, median, row, table, time, timed};
use crate::requests::Requests;
use crate::workload::{fill, update};

const FEW: usize = 100;
/// Long enough for the edges' pauses to have stopped growing.
const OUTAGE: Duration = Duration::from_secs(60);
/// By then access is being checked again, and at twice the usual rate: a first check comes early by up to half.
const RECHECKS_BEGIN: Duration = Duration::from_secs(260);
const IDLE: Duration = Duration::from_secs(54);
/// How long after a restart statuses are counted.
const AFTERMATH: Duration = Duration::from_secs(45);

/// The rows of the table of syncs.
type Syncs = Vec<(String, [String; 4])>;

struct Fleet {
    world: World,
    edges: Crew,
    /// Of an ordinary account. The apiserver never keeps a member of `system:masters` waiting.
    probe_token: String,
    /// When a crew last had to sync.
    requests: Requests,
}

fn memory(cloud: &Cloud, edges: usize) -> [String; 1] {
    let all = cloud.process.figure("status", "RssAnon");
    [format!("{}; {} each", bytes(all), bytes(all / edges as u64))]
}

impl Fleet {
    async fn new() -> Self {
        let mut values = usual_access();
        values["kubelet"] = json!({ "enabled": true });
        let world = World::with(&values, &[]).await;
        world.cluster.create_namespace("own").await;
        fill(&world.admin, CONFIGMAPS, 0..100, |number| configmap(&format!("shared-{number}"), json!({}))).await;
        let probe_token = world.cluster.account("probe", &[rule("", "namespaces", "get")]).await;
        Self { edges: Crew::new(world.cloud.address), world, probe_token, requests: Requests::default() }
    }

    async fn begin_counting(&mut self) {
        self.requests = Requests::so_far(&self.world.admin).await;
    }

    async fn counted(&self) -> Requests {
        Requests::so_far(&self.world.admin).await - self.requests
    }

    /// The times of a person's gets, ten a second, for as long as `goes_on` says.
    async fn gets(&self, mut goes_on: impl FnMut() -> bool + Send + 'static) -> Vec<Duration> {
        let client = Api::new(self.world.admin.base.clone()).with_token(&self.probe_token);
        let probe = async move {
            let (start, mut times) = (Instant::now(), Vec::new());
            client.get("/api/v1/namespaces/default").await.ok();
            while times.is_empty() || goes_on() {
                assert!(start.elapsed() < Duration::from_secs(900), "the fleet does not sync");
                let (answer, took) = timed(client.get("/api/v1/namespaces/default")).await;
                answer.ok();
                times.push(took);
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            times
        };
        // On a runtime of its own, or it would measure the queue of the simulated edges' tasks.
        let apart = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(probe);
        tokio::task::spawn_blocking(apart).await.unwrap()
    }

    /// The time until all are in sync, the apiserver's requests meanwhile, and its usual and slowest answer to a get.
    async fn sync(&self, crew: &Crew) -> [String; 4] {
        let (board, size) = (crew.board.clone(), crew.size());
        let (gets, took) = timed(self.gets(move || board.in_sync.load(Ordering::SeqCst) < size)).await;
        let Requests { all, statuses, leases, .. } = self.counted().await;
        let (requests, slowest) = (all - statuses - leases - gets.len() as u64, *gets.iter().max().unwrap());
        [time(took), requests.to_string(), time(median(gets)), time(slowest)]
    }

    async fn add_edges(&mut self, numbers: std::ops::Range<usize>) -> [String; 4] {
        let edges = self.edges.edges(&self.world, numbers).await;
        self.begin_counting().await;
        self.edges.start(edges);
        self.sync(&self.edges).await
    }

    /// From sending a change to the apiserver until `count` edges have applied it.
    async fn spread(&mut self, path: &str, count: usize) -> Duration {
        let start = Instant::now();
        update(&self.world.admin, path).await;
        self.edges.last_of(count, start).await
    }

    /// The time of an update for one edge, and the cloud's processor time during it.
    async fn single_update(&mut self) -> String {
        let (mut times, mut work) = (Vec::new(), Vec::new());
        for number in 0..3 * FEW {
            let before = self.world.cloud.process.processor_time();
            times.push(self.spread(&format!("{OWN}/{}", edge_name(number % FEW)), 1).await);
            work.push(self.world.cloud.process.processor_time().saturating_sub(before));
        }
        format!("{}; {} of the cloud's processor", time(median(times)), time(median(work)))
    }

    async fn consistent_lists(&mut self, count: usize) -> String {
        let (before, start) = (Requests::so_far(&self.world.admin).await, Instant::now());
        self.edges.board.listers.send_replace(count);
        let slowest = self.edges.last_of(count, start).await;
        let Requests { configmap_lists, reviews, .. } = Requests::so_far(&self.world.admin).await - before;
        format!("{}; {configmap_lists} reads and {reviews} reviews", time(slowest))
    }

    async fn all_statuses_written(&self) {
        let is_written = async || {
            tokio::time::sleep(Duration::from_secs(5)).await;
            self.counted().await.statuses as usize >= self.edges.size() - FEW
                && self.world.admin.items(EDGE_NODES).await.iter().filter(|it| it["status"].is_object()).count()
                    == self.edges.size()
        };
        within(Duration::from_secs(3600), "all statuses are written", is_written).await;
    }

    /// Kills the first replica, and changes the cluster behind its edges' backs.
    async fn kill_cloud(&mut self) {
        self.world.cloud.process.signal(Signal::SIGSTOP);
        let version = update(&self.world.admin, &format!("{CONFIGMAPS}/shared-0")).await;
        self.edges.board.changed_at.store(version, Ordering::SeqCst);
        self.begin_counting().await;
        self.world.cloud.process.kill();
        self.edges.out_of_sync().await;
    }

    /// Gives the row of its first sync.
    async fn at_rest(&mut self, size: usize) -> [String; 4] {
        self.add_edges(0..FEW).await;
        row(&format!("An update for one edge among {FEW}"), &[self.single_update().await]);
        let first = self.add_edges(FEW..size).await;
        let synced = Instant::now();
        self.all_statuses_written().await;
        row(
            "Requests for the statuses of those",
            &[format!("{} in {}", self.counted().await.statuses, time(synced.elapsed()))],
        );

        tokio::time::sleep(RECHECKS_BEGIN.saturating_sub(synced.elapsed())).await;
        self.begin_counting().await;
        let start = Instant::now();
        let gets = self.gets(move || start.elapsed() < IDLE).await;
        row("Idle: reviews a second", &[format!("{:.2}", self.counted().await.reviews as f64 / IDLE.as_secs_f64())]);
        row("Idle: a person's get", &[time(median(gets))]);

        row(&format!("An update for one edge among {size}"), &[self.single_update().await]);
        let mut times = Vec::new();
        for number in 0..5 {
            times.push(self.spread(&format!("{CONFIGMAPS}/shared-{number}"), size).await);
        }
        row("A shared update reaches all", &[time(median(times))]);
        for count in [size / 10, size] {
            row(&format!("{count} make a consistent list at once"), &[self.consistent_lists(count).await]);
        }
        row("The cloud's anonymous memory", &memory(&self.world.cloud, size));
        first
    }

    async fn restart(&mut self) -> [String; 4] {
        let first_peak = self.world.cloud.process.figure("status", "VmHWM");
        self.kill_cloud().await;
        tokio::time::sleep(OUTAGE).await;
        self.world.cloud.restart().await;
        let restarted = self.sync(&self.edges).await;
        tokio::time::sleep(AFTERMATH).await;
        let Requests { statuses, rosters, .. } = self.counted().await;
        row("Written in the minute after a restart", &[format!("{statuses} statuses and {rosters} Leases")]);
        row("Its anonymous memory then", &memory(&self.world.cloud, self.edges.size()));
        row("Its peak resident memory", &[bytes(self.world.cloud.process.figure("status", "VmHWM").max(first_peak))]);
        restarted
    }

    /// Starts a second replica with nodes, and restarts it.
    async fn add_nodes(&mut self, count: usize, syncs: &mut Syncs) -> (Cloud, Crew) {
        let mut second = Cloud::start(&self.world.cluster, &self.world.admin.base, &[]).await;
        let mut nodes = Crew::new(second.address);
        let simulated = nodes.nodes(&self.world, count).await;
        self.begin_counting().await;
        nodes.start(simulated);
        syncs.push((format!("First sync of {count} nodes, at a second replica"), self.sync(&nodes).await));
        row(&format!("Anonymous memory with {count} nodes"), &memory(&second, count));
        self.begin_counting().await;
        second.process.kill();
        nodes.out_of_sync().await;
        second.restart().await;
        syncs.push(("That one is restarted".into(), self.sync(&nodes).await));
        (second, nodes)
    }
}

pub async fn measure(size: usize) {
    let mut fleet = Fleet::new().await;
    let mut syncs = Vec::new();
    table(&[&format!("A fleet of {size}"), "One cloud replica"]);
    syncs.push(("First sync".into(), fleet.at_rest(size).await));
    syncs.push(("The only replica is killed, and returns a minute later".into(), fleet.restart().await));

    let (second, nodes) = fleet.add_nodes(size / 10, &mut syncs).await;

    fleet.edges.board.hubs.send_modify(|hubs| hubs.push(second.address));
    nodes.board.slowest_renewal.store(0, Ordering::SeqCst);
    fleet.kill_cloud().await;
    fleet.world.cloud.restart().await;
    syncs.push(("The first is restarted, and the edges spread over both".into(), fleet.sync(&fleet.edges).await));
    let slowest = Duration::from_micros(nodes.board.slowest_renewal.load(Ordering::SeqCst));
    row("The nodes' slowest lease while all edges reconnect", &[time(slowest)]);
    let moved = fleet.world.cloud.connections().await;
    fleet.edges.board.hubs.send_replace(vec![second.address]);
    fleet.kill_cloud().await;
    syncs.push((format!("One of two is killed, with {moved} edges"), fleet.sync(&fleet.edges).await));
    report(&syncs);
}

/// The nodes of [`measure`] alone.
pub async fn measure_nodes(size: usize) {
    let mut syncs = Vec::new();
    table(&[&format!("The nodes of a fleet of {size}"), "One cloud replica"]);
    Fleet::new().await.add_nodes(size / 10, &mut syncs).await;
    report(&syncs);
}

fn report(syncs: &Syncs) {
    table(&["Until all are in sync", "Time", "Requests to the apiserver", "A person's get", "The slowest"]);
    syncs.iter().for_each(|(name, cells)| row(name, cells));
}
