//! An edge's latest large write. The change that it makes goes back as a delta against it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use holdfast_proto::api::object::Object;
use holdfast_proto::sync::delta;
use holdfast_proto::wire::{Echo, Request};
use parking_lot::Mutex;
use tokio::time::Instant;

/// The edge keeps it for longer, since the change may wait for the link.
const KEPT: Duration = Duration::from_secs(30);
/// A change up to this size is left as it is.
const SMALL: usize = 1024;

struct Write {
    stream: u64,
    target: String,
    body: Bytes,
    until: Instant,
}

/// An edge's latest large write, which is kept for a short time. Clones share it.
#[derive(Clone, Default)]
pub struct LastWrite(Arc<Mutex<Option<Arc<Write>>>>);

impl LastWrite {
    /// Keeps the request on `stream` in place of any earlier write.
    pub fn set(&self, stream: u64, request: &Request) {
        let (target, body) = (request.split_target().0.into(), request.body.clone());
        *self.0.lock() = Some(Arc::new(Write { stream, target, body, until: Instant::now() + KEPT }));
    }

    /// Waits until the write is too old, and forgets it. Without a write it never resolves. Safe to cancel.
    pub async fn expire(&self) {
        let Some(until) = self.0.lock().as_ref().map(|write| write.until) else { return std::future::pending().await };
        Box::pin(tokio::time::sleep_until(until)).await;
        self.0.lock().take_if(|write| write.until == until);
    }

    /// Gives the object as a delta against the write, if that is much smaller. `usual` is the size of the change
    /// without it.
    ///
    /// Only for an object that the write names and has nearly all of. So the size tells nothing of another caller's secret.
    pub fn echo(&self, object: &Object, usual: usize) -> Option<Echo> {
        let write = self.0.lock().clone().filter(|_| usual > SMALL)?;
        let name = object.header.metadata.name.as_bytes();
        let names_it = |text: &[u8]| text.windows(name.len().max(1)).any(|part| part == name);
        let delta = (names_it(write.target.as_bytes()) || names_it(&write.body))
            .then(|| delta::encode(&write.body, &object.record))?;
        (delta.len() < usual / 4).then_some(Echo { request: write.stream, delta, body: Bytes::new() })
    }
}
