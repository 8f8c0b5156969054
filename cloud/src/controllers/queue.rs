//! A controller's work queue: the names of what needs a look, each once, and again with a backoff if that fails.

use std::collections::BTreeSet;
use std::time::Duration;

use holdfast_common::backoff::Backoff;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct WorkQueue {
    pending: Mutex<BTreeSet<String>>,
    has_work: Notify,
}

impl WorkQueue {
    pub fn add(&self, name: &str) {
        self.pending.lock().insert(name.into());
        self.has_work.notify_one();
    }

    /// Reconciles one name at a time, for ever. `task` says in the log what cannot be done, once for each name.
    pub async fn run<F>(&self, task: &str, reconcile: impl Fn(String) -> F)
    where
        F: Future<Output = anyhow::Result<()>>,
    {
        let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
        let mut failing = BTreeSet::new();
        let mut retry = Instant::now();
        loop {
            let mut due = tokio::select! {
                () = self.has_work.notified() => BTreeSet::new(),
                () = tokio::time::sleep_until(retry), if !failing.is_empty() => {
                    retry = Instant::now() + backoff.pause();
                    failing.clone()
                }
            };
            due.append(&mut self.pending.lock());
            for name in due {
                match reconcile(name.clone()).await {
                    Ok(()) => _ = failing.remove(&name),
                    Err(error) if failing.insert(name.clone()) => {
                        tracing::warn!(name, error = format!("{error:#}"), "cannot {task}; trying again");
                        backoff.reset();
                        retry = Instant::now();
                    }
                    Err(_) => {}
                }
            }
        }
    }
}
