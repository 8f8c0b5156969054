//! The one runner of the edge's controllers, modelled on kube-runtime's.
//!
//! A controller compares what is with what should be, and acts on the difference. The runner calls it once at the
//! start, and then when a [`Trigger`] fires or when its last [`Action`] says so. Calls never overlap.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, BoxStream, SelectAll};
use futures::{FutureExt, StreamExt};
use holdfast_common::backoff::Backoff;
use holdfast_common::process::one_line;
use holdfast_common::tasks::Tasks;
use holdfast_replica::{Catalog, Replica};
use tokio::sync::watch;
use tokio::time::sleep;

use crate::link::Link;

/// The first pause of a controller's backoff.
pub const FIRST_RETRY: Duration = Duration::from_secs(1);

/// Fires when something has changed that a controller goes by.
pub type Trigger = BoxStream<'static, ()>;

/// When a controller is to be called again.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Action {
    /// When a trigger fires.
    AwaitChange,
    /// When a trigger fires, or after this long.
    Requeue(Duration),
    /// After a pause that doubles each time, or when the link comes or goes. A trigger does not cut the pause short,
    /// since the failed try may itself have fired it.
    BackOff,
}

/// Something that the edge keeps in order for as long as it runs.
pub trait Controller: Send + 'static {
    /// What it does, for the log: "cannot NAME".
    const NAME: &str;
    /// The longest pause of [`Action::BackOff`].
    const LONGEST_RETRY: Duration = Duration::from_secs(300);
    /// How long the runner waits before each call, so that one call sees a burst of changes.
    const DEBOUNCE: Duration = Duration::ZERO;

    /// Names what the controller goes by.
    fn triggers(&self) -> Vec<Trigger>;

    /// Brings things in order. An error is logged unless it is the same as the last, and counts as [`Action::BackOff`].
    fn reconcile(&mut self) -> impl Future<Output = anyhow::Result<Action>> + Send;
}

/// Fires when `read` gives another value for the replica's catalog.
pub fn on_catalog<T: PartialEq + Send + Sync + 'static>(
    replica: &Replica,
    read: impl Fn(&Arc<Catalog>) -> T + Send + Sync + 'static,
) -> Trigger {
    let mut catalogs = replica.changes();
    let mut seen = read(&catalogs.borrow_and_update());
    let changes = async_stream::stream! {
        while catalogs.changed().await.is_ok() {
            let current = read(&catalogs.borrow_and_update());
            if current != seen {
                seen = current;
                yield;
            }
        }
    };
    changes.boxed()
}

/// Fires when a new value is sent.
pub fn on_change<T: Send + Sync + 'static>(values: watch::Receiver<T>) -> Trigger {
    stream::unfold(values, async |mut values| values.changed().await.ok().map(|()| ((), values))).boxed()
}

/// Fires when the link comes or goes.
pub fn on_link(link: &Link) -> Trigger {
    on_change(link.terms())
}

/// Runs a controller until `tasks` is dropped.
pub fn spawn<C: Controller>(tasks: &mut Tasks, link: &Link, controller: C) {
    tasks.spawn(C::NAME, (controller, link.clone()), |(controller, link)| run(controller, on_link(link)).boxed());
}

async fn run<C: Controller>(controller: &mut C, link_changes: Trigger) {
    let mut triggers = never_ending(controller.triggers());
    let mut link_changes = never_ending(vec![link_changes]);
    let mut backoff = Backoff::new(FIRST_RETRY, C::LONGEST_RETRY);
    let mut last_error = None;
    loop {
        if !C::DEBOUNCE.is_zero() {
            sleep(C::DEBOUNCE).await;
        }
        // The call sees all that has happened so far.
        while triggers.next().now_or_never().is_some() {}
        while link_changes.next().now_or_never().is_some() {
            backoff.reset();
        }

        let outcome = controller.reconcile().await.map_err(|error| one_line(&format!("{error:#}")));
        if let Some(reason) = outcome.as_ref().err().filter(|&reason| Some(reason) != last_error.as_ref()) {
            tracing::warn!(reason, "cannot {}", C::NAME);
        }
        last_error = outcome.clone().err();

        let action = outcome.unwrap_or(Action::BackOff);
        if action != Action::BackOff {
            backoff.reset();
        }
        match action {
            Action::AwaitChange => _ = triggers.next().await,
            Action::Requeue(pause) => _ = tokio::time::timeout(pause, triggers.next()).await,
            Action::BackOff => {
                if tokio::time::timeout(backoff.pause(), link_changes.next()).await.is_ok() {
                    backoff.reset();
                }
            }
        }
    }
}

/// Merges triggers. One that has ended, as when the agent stops, must not look like one that fires all the time.
fn never_ending(triggers: Vec<Trigger>) -> SelectAll<Trigger> {
    stream::select_all(triggers.into_iter().chain([stream::pending().boxed()]))
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    /// Gives the same action each time, and notes the second of each call.
    struct Scripted {
        action: Action,
        changes: watch::Receiver<()>,
        start: Instant,
        calls: Vec<u64>,
    }

    impl Controller for Scripted {
        const NAME: &str = "pass the test";

        fn triggers(&self) -> Vec<Trigger> {
            vec![on_change(self.changes.clone())]
        }

        async fn reconcile(&mut self) -> anyhow::Result<Action> {
            self.calls.push(self.start.elapsed().as_secs());
            Ok(self.action)
        }
    }

    /// The calls within 20 s, with a burst of changes after 4 s and a new connection after 10 s.
    async fn calls(action: Action) -> Vec<u64> {
        let (change, changes) = watch::channel(());
        let (connect, connections) = watch::channel(());
        let mut controller = Scripted { action, changes, start: Instant::now(), calls: Vec::new() };
        let events = async {
            sleep(Duration::from_secs(4)).await;
            change.send_replace(());
            change.send_replace(());
            drop(change);
            sleep(Duration::from_secs(6)).await;
            connect.send_replace(());
            sleep(Duration::from_secs(10)).await;
        };
        tokio::select! {
            () = run(&mut controller, on_change(connections)) => {}
            () = events => {}
        }
        controller.calls
    }

    #[tokio::test(start_paused = true)]
    async fn a_burst_of_changes_gives_one_call() {
        assert_eq!(calls(Action::AwaitChange).await, [0, 4]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_change_cuts_a_requeue_short() {
        assert_eq!(calls(Action::Requeue(Duration::from_secs(7))).await, [0, 4, 11, 18]);
    }

    #[tokio::test(start_paused = true)]
    async fn only_the_link_cuts_a_backoff_short() {
        assert_eq!(calls(Action::BackOff).await, [0, 1, 3, 7, 10, 11, 13, 17]);
    }
}
