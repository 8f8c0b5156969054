//! The harness: a real control plane, the real binaries, and a link that can be broken.
//!
//! It panics where it cannot go on, which fails a test. Whatever it starts ends when its value is dropped.

pub mod api;
pub mod cloud;
pub mod cluster;
pub mod conversation;
pub mod edge;
pub mod exports;
pub mod gate;
pub mod images;
pub mod keys;
pub mod kiosk;
pub mod migrations;
pub mod node;
pub mod objects;
pub mod office;
pub mod pki;
pub mod played;
pub mod process;
pub mod raw;
pub mod relay;
pub mod released;
pub mod shim;
pub mod tools;
pub mod upgrades;
pub mod workloads;
pub mod world;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use self::world::World;

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the crate is in the workspace").into()
}

/// The YAML blocks on a page of the manual.
pub fn yaml_in(page: &str) -> Vec<String> {
    blocks_in(page, "yaml")
}

/// The blocks in one language on a page of the manual.
pub fn blocks_in(page: &str, language: &str) -> Vec<String> {
    let text = std::fs::read_to_string(repository().join("docs").join(page)).unwrap();
    text.split(&format!("```{language}\n")).skip(1).filter_map(|rest| Some(rest.split_once("```")?.0.into())).collect()
}

/// On Ctrl-C it drops `work`, which ends its processes and removes its files.
pub async fn interruptible(work: impl Future<Output = ()>) -> anyhow::Result<()> {
    tokio::select! {
        () = holdfast_common::process::termination()? => anyhow::bail!("interrupted"),
        () = Box::pin(work) => Ok(()),
    }
}

/// Waits until `check` holds, for at most a minute.
pub async fn until(what: &str, mut check: impl AsyncFnMut() -> bool) {
    within(Duration::from_secs(60), what, &mut check).await;
}

pub async fn within(limit: Duration, what: &str, mut check: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !check().await {
        assert!(start.elapsed() < limit, "gave up after {limit:?} waiting until {what}");
        tokio::time::sleep((start.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(100))).await;
    }
}

/// For the waits that Holdfast promises to bound.
pub async fn at_most<T>(seconds: u64, work: impl Future<Output = T>) -> T {
    let start = Instant::now();
    let result = work.await;
    assert!(start.elapsed() < Duration::from_secs(seconds), "took {:?}, over {seconds} s", start.elapsed());
    result
}

/// Prints a line that shows although the test passes, unlike one of `eprintln!`.
pub fn show(line: &str) {
    std::io::Write::write_all(&mut std::io::stderr(), format!("{line}\n").as_bytes()).unwrap();
}
