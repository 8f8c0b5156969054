//! Runs a program's background tasks, and starts one again if it panics.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::task::{JoinError, JoinSet};

use crate::backoff::Backoff;

const FIRST_RESTART: Duration = Duration::from_secs(1);
const LONGEST_RESTART: Duration = Duration::from_secs(60);

/// Runs work that waits for programs or for the disk on a thread of its own.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(JoinError::try_into_panic) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The program is stopping.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// A program's background tasks. Dropping it ends them.
#[derive(Default)]
pub struct Tasks(JoinSet<()>);

impl Tasks {
    /// Runs `run` on `state` until it returns. After a panic it is called again, with the state as it was left.
    ///
    /// The process does not exit for that, since the other tasks may be what keeps a shop open.
    pub fn spawn<S: Send + 'static>(&mut self, name: &'static str, mut state: S, run: fn(&mut S) -> BoxFuture<'_, ()>) {
        self.0.spawn(async move {
            let mut backoff = Backoff::new(FIRST_RESTART, LONGEST_RESTART);
            while AssertUnwindSafe(run(&mut state)).catch_unwind().await.is_err() {
                tracing::error!(task = name, "a task has panicked, and is started again");
                tokio::time::sleep(backoff.pause()).await;
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_task_that_panics_runs_again_with_its_state() {
        let (sender, mut receiver) = tokio::sync::mpsc::channel(1);
        let mut tasks = Tasks::default();
        tasks.spawn("count", (0, sender), |(runs, sender)| {
            async move {
                *runs += 1;
                assert!(*runs > 2, "on purpose");
                sender.send(*runs).await.unwrap();
            }
            .boxed()
        });
        assert_eq!(receiver.recv().await, Some(3));
        assert_eq!(receiver.recv().await, None, "one that returns is not started again");
    }
}
