//! Holds an edge's feeds back while its disk is behind, so that its link stays free for all else.

use holdfast_proto::wire::{Capabilities, Capability, FEED_WINDOW};
use tokio::sync::watch;

/// The bytes that have been sent and are not yet on the edge's disk. `None` for an edge that gives no credit.
pub struct Window(Option<watch::Sender<i64>>);

const LIMIT: i64 = FEED_WINDOW as i64;

impl Window {
    pub fn new(capabilities: Capabilities) -> Self {
        Self(capabilities.has(Capability::FeedCredit).then(|| watch::Sender::new(0)))
    }

    pub async fn open(&self) {
        if let Some(owed) = self.0.as_ref().filter(|owed| *owed.borrow() >= LIMIT) {
            let _ = Box::pin(owed.subscribe().wait_for(|&owed| owed < LIMIT)).await;
        }
    }

    /// A frame counts only once it has left, so a large one on a slow link holds up no other.
    pub fn sent(&self, bytes: usize) {
        if let Some(owed) = &self.0 {
            owed.send_if_modified(|owed| {
                *owed += bytes as i64;
                false
            });
        }
    }

    /// It can come before the sender has counted the frame, so what is owed may be below zero.
    pub fn credit(&self, bytes: u32) {
        if let Some(owed) = &self.0 {
            owed.send_modify(|owed| *owed = owed.saturating_sub(bytes.into()));
        }
    }
}
