//! What has crossed a link, message by message, from the trace logs of its two ends.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use serde::Deserialize;

use crate::report::{an_hour, bytes, row, table};

/// The variables with which a program writes such a log.
pub const TRACING: [(&str, &str); 2] = [("HOLDFAST_LOG_LEVEL", "trace"), ("HOLDFAST_LOG_FORMAT", "json")];

#[derive(Deserialize)]
struct Traced {
    stream: u64,
    bytes: u64,
    frame: String,
}

#[derive(Default)]
struct Tally {
    frames: u64,
    /// To the cloud, and to the edge.
    bytes: [u64; 2],
}

fn traced(log: &str) -> impl Iterator<Item = Traced> {
    log.lines().filter_map(|line| serde_json::from_str(line).ok())
}

/// `logs` are the hub's and the edge's. Only what follows `from` in each counts, and took `time`.
pub fn report(logs: [&str; 2], from: [usize; 2], time: Duration, metered: u64) {
    let opens_a_stream = |it: &Traced| it.frame.contains(' ');
    let topics: HashMap<_, _> = traced(logs[0]).filter(opens_a_stream).map(|it| (it.stream, it.frame)).collect();
    let mut tallies = BTreeMap::<String, Tally>::new();
    for direction in 0..2 {
        for Traced { stream, bytes, frame } in traced(&logs[direction][from[direction]..]) {
            let topic = match topics.get(&stream) {
                Some(topic) if frame == "Changes" => topic.replace("Application", "Changes of"),
                Some(topic) if !topic.starts_with("Application") => topic.clone(),
                _ => frame,
            };
            let tally = tallies.entry(topic).or_default();
            tally.frames += 1;
            tally.bytes[direction] += bytes;
        }
    }
    table(&["In an hour", "Frames", "To the cloud", "To the edge"]);
    for (topic, tally) in &tallies {
        let [up, down] = tally.bytes.map(|count| bytes(an_hour(count, time)));
        row(topic, &[an_hour(tally.frames, time).to_string(), up, down]);
    }
    let framing = metered - tallies.values().flat_map(|tally| tally.bytes).sum::<u64>();
    row("WebSocket, TLS, TCP and IP, both ways", &[String::new(), bytes(an_hour(framing, time)), String::new()]);
}
