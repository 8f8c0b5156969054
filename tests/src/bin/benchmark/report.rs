//! Figures, and Markdown tables of them.

use std::time::{Duration, Instant};

pub fn table(columns: &[&str]) {
    println!("\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}

pub fn row(name: &str, cells: &[String]) {
    println!("| {name} | {} |", cells.join(" | "));
}

/// Three digits, and powers of 1,000.
fn scaled(mut value: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 1000.0 && unit + 1 < units.len() {
        (value, unit) = (value / 1000.0, unit + 1);
    }
    let decimals = if unit == 0 { 0 } else { usize::from(value < 100.0) + usize::from(value < 10.0) };
    format!("{value:.decimals$} {}", units[unit])
}

pub fn bytes(count: u64) -> String {
    scaled(count as f64, &["B", "KB", "MB", "GB"])
}

pub fn time(time: Duration) -> String {
    scaled(time.as_secs_f64() * 1e6, &["µs", "ms", "s"])
}

/// Scales up what was counted in `time`.
pub fn an_hour(count: u64, time: Duration) -> u64 {
    count * 3600 / time.as_secs()
}

pub fn median<T: Ord + Copy>(mut samples: Vec<T>) -> T {
    samples.sort();
    samples[samples.len() / 2]
}

pub async fn timed<T>(work: impl Future<Output = T>) -> (T, Duration) {
    let start = Instant::now();
    (work.await, start.elapsed())
}

/// The median time of `runs` calls.
pub async fn typical(runs: usize, mut work: impl AsyncFnMut(usize)) -> Duration {
    let mut samples = Vec::new();
    for run in 0..runs {
        samples.push(timed(work(run)).await.1);
    }
    median(samples)
}
