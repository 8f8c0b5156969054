//! One question to the apiserver that many ask. An answer serves all who asked before it was sent.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

/// Between two batches for which no read waits. It bounds what a fleet that reconnects can ask.
const RENEWAL_PAUSE: Duration = Duration::from_millis(400);
/// After a batch that has served this many, more are on their way, and even a read waits for them to gather.
const CROWD: usize = 16;
const CROWD_PAUSE: Duration = Duration::from_millis(40);

/// Whether a client's read waits for an answer, or the request may be put off to gather more askers.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Urgency {
    ReadWaits,
    Renewal,
}

/// Which answer will do.
#[derive(Debug, Clone, Copy)]
pub struct Need {
    /// One to a request that was sent after this.
    pub since: Instant,
    pub urgency: Urgency,
}

impl Need {
    /// Gives a need that only a request sent from now on meets.
    pub fn now(urgency: Urgency) -> Self {
        Self { since: Instant::now(), urgency }
    }

    /// Gives a need that an answer up to `age` old meets.
    pub fn within(age: Duration, urgency: Urgency) -> Self {
        let now = Instant::now();
        Self { since: now.checked_sub(age).unwrap_or(now), urgency }
    }
}

struct Answer<T> {
    sent: Instant,
    value: T,
    /// How many had waited for it.
    askers: usize,
}

struct State<T> {
    latest: Option<Answer<T>>,
    /// It belongs to no asker, so it goes on for as long as any of them waits.
    batch: Option<AbortOnDropHandle<()>>,
    /// Tells that batch from one that was given up, and has not ended yet.
    number: u64,
    waiting: usize,
    /// Those who have come since the last request was sent, and whether a read is among them.
    gathered: usize,
    urgency: Urgency,
}

struct Shared<T> {
    state: Mutex<State<T>>,
    /// A batch has ended.
    answered: Notify,
    /// A read has come.
    hurry: Notify,
}

/// One question, whose askers share requests and the latest answer.
pub struct Coalescer<T>(Arc<Shared<T>>);

impl<T> Default for Coalescer<T> {
    fn default() -> Self {
        let state = State { latest: None, batch: None, number: 0, waiting: 0, gathered: 0, urgency: Urgency::Renewal };
        Self(Arc::new(Shared { state: state.into(), answered: Notify::new(), hurry: Notify::new() }))
    }
}

impl<T: Clone> State<T> {
    fn answer_for(&self, need: Need) -> Option<T> {
        self.latest.as_ref().filter(|answer| answer.sent >= need.since).map(|answer| answer.value.clone())
    }

    fn next_start(&self) -> Option<Instant> {
        let Answer { sent, askers, .. } = self.latest.as_ref()?;
        match self.urgency {
            Urgency::Renewal => Some(*sent + RENEWAL_PAUSE),
            Urgency::ReadWaits => (*askers >= CROWD).then(|| *sent + CROWD_PAUSE),
        }
    }
}

/// Counts an asker for as long as it lives.
struct Waiting<'a, T>(&'a Shared<T>);

impl<'a, T> Waiting<'a, T> {
    fn new(shared: &'a Shared<T>, urgency: Urgency) -> Self {
        let mut state = shared.state.lock();
        state.waiting += 1;
        state.gathered += 1;
        if urgency == Urgency::ReadWaits {
            state.urgency = urgency;
            shared.hurry.notify_waiters();
        }
        Self(shared)
    }
}

impl<T> Drop for Waiting<'_, T> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.waiting -= 1;
        if state.waiting == 0 {
            state.batch = None;
        }
    }
}

impl<T: Clone + Send + 'static> Coalescer<T> {
    /// Gives an answer that meets the need. `request` is made only if no other asker's will do.
    pub async fn ask<F>(&self, need: Need, request: impl Fn() -> F) -> T
    where
        F: Future<Output = T> + Send + 'static,
    {
        if let Some(answer) = self.0.state.lock().answer_for(need) {
            return answer;
        }
        let _waiting = Waiting::new(&self.0, need.urgency);
        loop {
            // Before the look, so that no answer is missed.
            let answered = self.0.answered.notified();
            {
                let mut state = self.0.state.lock();
                if let Some(answer) = state.answer_for(need) {
                    return answer;
                }
                if state.batch.is_none() {
                    state.number += 1;
                    let batch = self.0.clone().batch(state.number, request());
                    state.batch = Some(AbortOnDropHandle::new(tokio::spawn(batch)));
                }
            }
            answered.await;
        }
    }
}

/// Makes way for the next batch however this one ends, even by a panic.
struct Ending<'a, T>(&'a Shared<T>, u64);

impl<T> Drop for Ending<'_, T> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        if state.number == self.1 {
            state.batch = None;
        }
        self.0.answered.notify_waiters();
    }
}

impl<T: Clone> Shared<T> {
    async fn batch(self: Arc<Self>, number: u64, request: impl Future<Output = T>) {
        let _ending = Ending(&self, number);
        loop {
            let hurry = self.hurry.notified();
            let Some(start) = self.state.lock().next_start().filter(|&start| start > Instant::now()) else { break };
            let _ = tokio::time::timeout_at(start, hurry).await;
        }
        let (sent, askers) = {
            let mut state = self.state.lock();
            state.urgency = Urgency::Renewal;
            (Instant::now(), std::mem::take(&mut state.gathered))
        };
        let value = request.await;
        self.state.lock().latest = Some(Answer { sent, value, askers });
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use proptest::prelude::*;
    use tokio::time::{sleep, timeout};

    use super::*;

    const TAKES: Duration = Duration::from_millis(10);

    /// When it comes and for how long it waits, in milliseconds.
    type Asker = (u64, u64, Urgency);

    /// Gives how many requests were made, and how many askers got an answer.
    fn run(askers: impl IntoIterator<Item = Asker>) -> (usize, usize) {
        let (coalescer, count) = (Coalescer::default(), Arc::new(AtomicUsize::new(0)));
        let request = || {
            let count = count.clone();
            async move {
                count.fetch_add(1, Ordering::Relaxed);
                let sent = Instant::now();
                sleep(TAKES).await;
                sent
            }
        };
        let ask = async |(comes, patience, urgency): Asker| {
            sleep(Duration::from_millis(comes)).await;
            let need = Need::now(urgency);
            let sent = timeout(Duration::from_millis(patience), coalescer.ask(need, request)).await.ok()?;
            assert!(sent >= need.since, "the answer is older than the question");
            Some(())
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        let answers = runtime.block_on(futures::future::join_all(askers.into_iter().map(ask)));
        (count.load(Ordering::Relaxed), answers.into_iter().flatten().count())
    }

    #[test]
    fn a_crowd_shares_few_requests() {
        let within = |millis: u64, urgency| run((0..1000).map(|number| (number * millis / 1000, 1000, urgency))).0;
        assert!(within(200, Urgency::ReadWaits) <= 8 && within(10_000, Urgency::Renewal) <= 27);
    }

    #[test]
    fn a_read_waits_neither_for_other_reads_nor_for_the_pause_of_renewals() {
        assert_eq!(run([0, 14, 28].map(|comes| (comes, 13, Urgency::ReadWaits))), (3, 3));
        assert_eq!(
            run([(0, 13, Urgency::Renewal), (20, 1000, Urgency::Renewal), (30, 13, Urgency::ReadWaits)]),
            (2, 3)
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_that_panics_is_made_again() {
        let (coalescer, count) = (Coalescer::default(), AtomicUsize::new(0));
        let request = || {
            let is_first = count.fetch_add(1, Ordering::Relaxed) == 0;
            async move { assert!(!is_first) }
        };
        timeout(Duration::from_secs(1), coalescer.ask(Need::now(Urgency::ReadWaits), request)).await.unwrap();
    }

    #[test]
    fn a_request_outlasts_whoever_began_it() {
        assert_eq!(run([(0, 5, Urgency::ReadWaits), (0, 13, Urgency::ReadWaits)]), (1, 1));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn whoever_is_patient_gets_an_answer_and_none_is_older_than_its_question(askers in prop::collection::vec(
            (0..100_u64, prop_oneof![0..30_u64, Just(1000)], prop_oneof![Just(Urgency::ReadWaits), Just(Urgency::Renewal)]),
            1..40,
        )) {
            prop_assert!(run(askers.clone()).1 >= askers.iter().filter(|asker| asker.1 == 1000).count());
        }
    }
}
