//! Pauses between the tries of something that fails.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Gives pauses that double, up to a longest one.
pub struct Backoff {
    builder: ExponentialBuilder,
    pauses: ExponentialBackoff,
}

impl Backoff {
    /// Starts at `first`, and stays at `longest` once it has reached that.
    pub fn new(first: Duration, longest: Duration) -> Self {
        let builder = ExponentialBuilder::new().with_min_delay(first).with_max_delay(longest).without_max_times();
        Self { builder, pauses: builder.build() }
    }

    /// Adds up to as much again to each pause, so that many who fail together do not come back together.
    pub fn with_jitter(self) -> Self {
        let builder = self.builder.with_jitter();
        Self { builder, pauses: builder.build() }
    }

    /// Gives the next pause.
    pub fn pause(&mut self) -> Duration {
        self.pauses.next().unwrap_or_default()
    }

    /// Starts over with the first pause.
    pub fn reset(&mut self) {
        self.pauses = self.builder.build();
    }
}
