//! The bodies of the latest large writes. The cloud sends the changes that they make as deltas against them.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use holdfast_proto::wire::change::What;
use holdfast_proto::wire::{Body, Frame};
use tokio::time::Instant;

const MAX_BYTES: usize = 4 << 20;
const MAX_WRITES: usize = 32;
/// From the start of the write, which can take minutes on a slow link.
const KEPT: Duration = Duration::from_secs(300);

struct Write {
    stream: u64,
    body: Bytes,
    until: Instant,
}

/// The bodies of the latest large writes, the newest first.
#[derive(Default)]
pub struct Echoes(VecDeque<Write>);

impl Echoes {
    /// Keeps the body of the write on `stream`, and drops the oldest ones that are over the limits.
    pub fn keep(&mut self, stream: u64, body: Bytes, now: Instant) {
        self.0.push_front(Write { stream, body, until: now + KEPT });
        while self.0.len() > MAX_WRITES || self.0.iter().map(|write| write.body.len()).sum::<usize>() > MAX_BYTES {
            self.0.pop_back();
        }
    }

    /// Drops the bodies whose time is up.
    pub fn forget_old(&mut self, now: Instant) {
        self.0.retain(|write| now < write.until);
    }

    /// Gives each echo in a frame the body that it is a delta against. A change whose body is gone does not fit what is
    /// stored, and its subscription syncs again.
    pub fn complete(&self, frame: &mut Frame) {
        let Some(Body::Changes(changes)) = &mut frame.body else { return };
        for change in &mut changes.changes {
            if let Some(What::Echo(echo)) = &mut change.what {
                let write = self.0.iter().find(|write| write.stream == echo.request);
                echo.body = write.map(|write| write.body.clone()).unwrap_or_default();
            }
        }
    }
}
