//! What one edge may ask of the registries and of the hub's processor, which all edges share.

use std::sync::Arc;
use std::time::{Duration, Instant};

use holdfast_proto::wire::PullFailure;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

/// An edge may open one pull in this time, after a burst.
const INTERVAL: Duration = Duration::from_millis(500);
const BURST: u32 = 200;

/// The quota of one connection.
pub struct Quota {
    pub edge: String,
    /// When its pulls so far would have been made, at one in each [`INTERVAL`].
    caught_up: Mutex<Instant>,
    /// It has one place in the queue for packing.
    pub packing: Semaphore,
}

impl Quota {
    /// Makes a quota that is unused.
    pub fn new(edge: &str) -> Arc<Self> {
        Arc::new(Self { edge: edge.into(), caught_up: Instant::now().into(), packing: Semaphore::new(1) })
    }

    /// Counts a pull, or fails if the edge has made too many.
    pub fn take(&self, now: Instant) -> Result<(), PullFailure> {
        let mut caught_up = self.caught_up.lock();
        if *caught_up >= now + INTERVAL * BURST {
            return Err(PullFailure {
                retry_after: 1,
                ..PullFailure::unavailable("this node has made too many pulls")
            });
        }
        *caught_up = now.max(*caught_up) + INTERVAL;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_a_burst_an_edge_gets_two_pulls_a_second() {
        let (quota, now) = (Quota::new("a"), Instant::now());
        let granted = |now| (0..1000).filter(|_| quota.take(now).is_ok()).count();
        assert_eq!([now, now + Duration::from_secs(5)].map(granted), [200, 10]);
    }
}
