//! The numbers of streams.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// One of the two ends of the link.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Side {
    Edge,
    Cloud,
}

impl Side {
    /// Gives the side that opens the stream with this number. Each side has its own half of the numbers, so both can
    /// open a stream at the same moment.
    pub fn of_stream(stream: u64) -> Self {
        if stream.is_multiple_of(2) { Self::Cloud } else { Self::Edge }
    }
}

/// Hands out the numbers of one side, each once. Its copies count together.
#[derive(Clone)]
pub struct Numbers(Arc<AtomicU64>);

impl Numbers {
    /// Starts at the first number of `side`.
    pub fn of(side: Side) -> Self {
        Self(Arc::new(AtomicU64::new(match side {
            Side::Edge => 1,
            Side::Cloud => 2,
        })))
    }

    /// Gives the next number.
    pub fn take(&self) -> u64 {
        self.0.fetch_add(2, Ordering::Relaxed)
    }
}
