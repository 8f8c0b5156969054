//! Bounds the memory of the informers that exist only for one edge's field selectors.
//!
//! All other informers together hold each object about once. These can hold it again for each selector.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use holdfast_proto::wire::Failure;
use tokio::sync::{Semaphore, SemaphorePermit};

const MAX_BYTES: usize = 128 << 20;

/// One informer's share of the memory that an edge's field selectors may take.
pub struct Quota {
    total: Arc<AtomicUsize>,
    listing: Arc<Semaphore>,
    own: AtomicUsize,
}

impl Default for Quota {
    fn default() -> Self {
        Self { total: Arc::default(), listing: Semaphore::new(1).into(), own: AtomicUsize::new(0) }
    }
}

impl Quota {
    /// Gives an empty share of the same quota, for another informer of the same edge.
    pub fn share(&self) -> Self {
        Self { total: self.total.clone(), listing: self.listing.clone(), own: AtomicUsize::new(0) }
    }

    /// Waits for the turn to list, which one of the edge's informers has at a time.
    pub async fn turn(&self) -> Option<SemaphorePermit<'_>> {
        self.listing.acquire().await.ok()
    }

    /// Notes that the informer now holds `bytes` of objects. It fails if the total has grown and is over the limit.
    pub fn set(&self, bytes: usize) -> Result<(), Failure> {
        let change = bytes.wrapping_sub(self.own.swap(bytes, Ordering::Relaxed));
        let before = self.total.fetch_add(change, Ordering::Relaxed);
        let total = before.wrapping_add(change);
        if total > MAX_BYTES.max(before) {
            let limit =
                format!("this edge's field selectors make the cloud hold {MAX_BYTES} bytes of objects, its limit");
            return Err(Failure::limit(limit));
        }
        Ok(())
    }
}

impl Drop for Quota {
    fn drop(&mut self) {
        self.total.fetch_sub(*self.own.get_mut(), Ordering::Relaxed);
    }
}
