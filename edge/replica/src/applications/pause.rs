//! When to try again what has failed.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

const FIRST: Duration = Duration::from_secs(1);
const LONGEST: Duration = Duration::from_secs(20);

/// A pause that grows while things fail, and shrinks while they do not.
#[derive(Clone, Copy)]
pub enum Pause {
    Running {
        left: Duration,
        length: Duration,
    },
    /// The next pause is at least `next` long. That shrinks for as long as nothing fails.
    Over {
        next: Duration,
    },
}

impl Default for Pause {
    fn default() -> Self {
        Self::Over { next: Duration::ZERO }
    }
}

fn lengths() -> ExponentialBackoff {
    ExponentialBuilder::new().with_min_delay(FIRST).with_max_delay(LONGEST).with_max_times(8).build()
}

impl Pause {
    /// Whether a pause has started and not yet ended.
    pub fn is_running(&self) -> bool {
        matches!(self, Self::Running { .. })
    }

    /// Starts a pause, unless one is running.
    pub fn start(&mut self) {
        if let Self::Over { next } = *self {
            let length = lengths().find(|&length| length >= next).unwrap_or(LONGEST);
            *self = Self::Running { left: length, length };
        }
    }

    /// Lets time pass, and says whether that ends the pause.
    pub fn pass(&mut self, elapsed: Duration) -> bool {
        let was_running = self.is_running();
        *self = match *self {
            Self::Running { left, length } if elapsed < left => Self::Running { left: left - elapsed, length },
            Self::Running { length, .. } => Self::Over { next: lengths().find(|&it| it > length).unwrap_or(LONGEST) },
            Self::Over { next } => Self::Over { next: next.saturating_sub(elapsed) },
        };
        was_running && !self.is_running()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_while_things_fail_and_shrink_while_they_do_not() {
        let mut pause = Pause::default();
        let mut seconds_after = |calm| {
            pause.pass(Duration::from_secs(calm));
            pause.start();
            (1..).find(|_| pause.pass(Duration::from_secs(1))).unwrap()
        };
        assert_eq!([0, 0, 0, 0, 0, 0, 0, 12, 19, 0].map(&mut seconds_after), [1, 2, 4, 8, 16, 20, 20, 8, 1, 2]);
    }
}
