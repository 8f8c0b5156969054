//! End-to-end tests: the real programs against a real etcd and kube-apiserver, a new pair for each test.

mod access;
mod autonomy;
mod chaos;
mod chart;
mod clients;
mod clones;
mod cluster_faults;
#[path = "../common/mod.rs"]
mod common;
mod compatibility;
mod differential;
mod events;
mod guest;
mod hub_outages;
mod hub_rights;
mod images;
mod informers;
mod kinds;
mod kubelet;
mod limits;
mod link_faults;
mod local_leases;
mod local_view;
mod migrations;
mod networks;
mod offline;
mod offline_readiness;
mod operating;
mod passthrough;
mod pins;
mod programs;
mod readmission;
mod restarts;
mod reviews;
mod rollouts;
mod settings;
mod sharing;
mod sites;
mod store_faults;
mod tokens;
mod tunnel;
mod unannounced;
mod verdicts;
mod watches;
mod websockets;

use std::time::{Duration, Instant};

/// For the waits that Holdfast promises to bound.
async fn at_most<T>(seconds: u64, work: impl Future<Output = T>) -> T {
    let start = Instant::now();
    let result = work.await;
    assert!(start.elapsed() < Duration::from_secs(seconds), "took {:?}, over {seconds} s", start.elapsed());
    result
}
