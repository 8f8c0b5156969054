//! When to try again what has failed.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

const FIRST: Duration = Duration::from_secs(1);
const LONGEST: Duration = Duration::from_secs(20);

pub struct Pause {
    state: State,
    lengths: ExponentialBackoff,
}

enum State {
    Running {
        left: Duration,
        length: Duration,
    },
    /// If nothing fails for this much longer, the next pause is a first one again.
    Over {
        probation: Duration,
    },
}

fn lengths() -> ExponentialBackoff {
    ExponentialBuilder::new().with_min_delay(FIRST).with_max_delay(LONGEST).without_max_times().build()
}

impl Default for Pause {
    fn default() -> Self {
        Self { state: State::Over { probation: Duration::ZERO }, lengths: lengths() }
    }
}

impl Pause {
    pub fn is_running(&self) -> bool {
        matches!(self.state, State::Running { .. })
    }

    pub fn start(&mut self) {
        let State::Over { probation } = self.state else { return };
        if probation.is_zero() {
            self.lengths = lengths();
        }
        let length = self.lengths.next().unwrap_or(LONGEST);
        self.state = State::Running { left: length, length };
    }

    /// True if that ends it.
    pub fn pass(&mut self, elapsed: Duration) -> bool {
        let was_running = self.is_running();
        self.state = match self.state {
            State::Running { left, length } if elapsed < left => State::Running { left: left - elapsed, length },
            State::Running { length, .. } => State::Over { probation: (2 * length).min(LONGEST) },
            State::Over { probation } => State::Over { probation: probation.saturating_sub(elapsed) },
        };
        was_running && !self.is_running()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_while_things_fail_and_start_over_after_a_calm() {
        let mut pause = Pause::default();
        let mut seconds_after = |calm| {
            pause.pass(Duration::from_secs(calm));
            pause.start();
            (1..).find(|_| pause.pass(Duration::from_secs(1))).unwrap()
        };
        assert_eq!([0, 0, 0, 0, 0, 0, 5, 20, 0].map(&mut seconds_after), [1, 2, 4, 8, 16, 20, 20, 1, 2]);
    }
}
