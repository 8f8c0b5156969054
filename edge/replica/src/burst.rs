//! Spaces commits out while changes pour in. A commit costs the flash as much as twenty changes do.

use std::time::{Duration, Instant};

use tokio::sync::mpsc::Receiver;

/// So many frames in one batch have come faster than the disk takes them one by one.
const FRAMES: usize = 3;
const SPACING: Duration = Duration::from_millis(25);
const STEP: Duration = Duration::from_millis(2);

/// Decides how long a batch waits for more changes.
#[derive(Default)]
pub struct Burst {
    /// The next batch may wait for more until then.
    next_commit: Option<Instant>,
}

impl Burst {
    /// Adds what comes to the batch during a burst, and blocks for that. Anything but a change has someone waiting, and
    /// ends the wait.
    pub fn fill<T>(&mut self, batch: &mut Vec<T>, inbox: &mut Receiver<T>, is_change: impl Fn(&T) -> bool) {
        while self.next_commit.is_some_and(|at| Instant::now() < at) && batch.iter().all(&is_change) {
            std::thread::sleep(STEP);
            let waiting = inbox.len();
            batch.extend(std::iter::from_fn(|| inbox.try_recv().ok()).take(waiting));
        }
        let is_burst = batch.iter().filter(|it| is_change(it)).count() >= FRAMES;
        self.next_commit = is_burst.then(|| Instant::now() + SPACING);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_changes_that_follow_a_burst_wait_for_more() {
        let size_after = |first: &[bool], second: bool| {
            let ((sender, mut inbox), mut burst) = (tokio::sync::mpsc::channel(1), Burst::default());
            burst.fill(&mut first.to_vec(), &mut inbox, |&it| it);
            // However slowly the test runs.
            burst.next_commit = burst.next_commit.map(|at| at + Duration::from_secs(60));
            sender.try_send(false).unwrap();
            let mut batch = vec![second];
            burst.fill(&mut batch, &mut inbox, |&it| it);
            batch.len()
        };
        assert_eq!(
            [size_after(&[true; 3], true), size_after(&[true; 3], false), size_after(&[true; 2], true)],
            [2, 1, 1]
        );
    }
}
