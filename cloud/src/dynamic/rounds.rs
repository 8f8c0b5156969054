//! One question to the apiserver that many ask. An answer serves all who asked before it was sent.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;

/// Between two rounds for which no read waits. It bounds what a fleet that reconnects can ask.
const RENEWAL_PAUSE: Duration = Duration::from_millis(400);
/// After a round that has served this many, more are on their way, and even a read waits for them to gather.
const CROWD: usize = 16;
const CROWD_PAUSE: Duration = Duration::from_millis(40);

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
    pub fn now(urgency: Urgency) -> Self {
        Self { since: Instant::now(), urgency }
    }
}

struct Round<T> {
    sent: Instant,
    answer: T,
    served: usize,
}

pub struct Rounds<T> {
    /// Askers get it in order, so all whom an answer serves have it before the next round begins.
    turn: Semaphore,
    latest: Mutex<Option<Round<T>>>,
}

impl<T> Default for Rounds<T> {
    fn default() -> Self {
        Self { turn: Semaphore::new(1), latest: Mutex::new(None) }
    }
}

impl<T: Clone> Rounds<T> {
    /// `request` is made only if no other asker's will do. If this asker gives up, the next one makes its own.
    pub async fn ask<F: Future<Output = T>>(&self, need: Need, request: impl FnOnce() -> F) -> T {
        if let Some(answer) = self.answer_for(need) {
            return answer;
        }
        let _turn = self.turn.acquire().await;
        if let Some(answer) = self.answer_for(need) {
            return answer;
        }
        if let Some(start) = self.next_start(need.urgency).filter(|&start| start > Instant::now()) {
            tokio::time::sleep_until(start).await;
        }
        let sent = Instant::now();
        // Most askers never get here, and need no room for it.
        let answer = Box::pin(request()).await;
        *self.latest.lock() = Some(Round { sent, answer: answer.clone(), served: 1 });
        answer
    }

    fn answer_for(&self, need: Need) -> Option<T> {
        let mut latest = self.latest.lock();
        let round = latest.as_mut().filter(|round| round.sent > need.since)?;
        round.served += 1;
        Some(round.answer.clone())
    }

    fn next_start(&self, urgency: Urgency) -> Option<Instant> {
        let latest = self.latest.lock();
        let Round { sent, served, .. } = latest.as_ref()?;
        match urgency {
            Urgency::Renewal => Some(*sent + RENEWAL_PAUSE),
            Urgency::ReadWaits => (*served >= CROWD).then(|| *sent + CROWD_PAUSE),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use proptest::prelude::*;
    use tokio::time::{sleep, timeout};

    use super::*;

    const TAKES: Duration = Duration::from_millis(10);

    /// Each asker comes after its first number of milliseconds, and gives up after its second. Gives the requests.
    fn requests(askers: &[(u64, u64)], urgency: Urgency) -> usize {
        let (rounds, count) = (Rounds::default(), Cell::new(0));
        let request = || async {
            count.set(count.get() + 1);
            let sent = Instant::now();
            sleep(TAKES).await;
            sent
        };
        let ask = async |&(comes, patience): &(u64, u64)| {
            sleep(Duration::from_millis(comes)).await;
            let need = Need::now(urgency);
            match timeout(Duration::from_millis(patience), rounds.ask(need, request)).await {
                Ok(sent) => assert!(sent >= need.since, "the answer is older than the question"),
                Err(_) => assert!(patience < 1000, "a patient asker got no answer"),
            }
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        runtime.block_on(futures::future::join_all(askers.iter().map(ask)));
        count.get()
    }

    #[test]
    fn a_crowd_shares_few_requests() {
        let within = |millis: u64| (0..1000).map(|number| (number * millis / 1000, 1000)).collect::<Vec<_>>();
        assert!(requests(&within(200), Urgency::ReadWaits) <= 8);
        assert!(requests(&within(10_000), Urgency::Renewal) <= 27);
    }

    #[test]
    fn a_reader_that_is_alone_never_waits_for_others() {
        assert_eq!(requests(&[(0, 11), (12, 11), (24, 11)], Urgency::ReadWaits), 3);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn no_answer_is_older_than_its_question(
            askers in prop::collection::vec((0..100_u64, prop_oneof![0..30_u64, Just(1000)]), 1..40),
            urgency in prop_oneof![Just(Urgency::ReadWaits), Just(Urgency::Renewal)],
        ) {
            prop_assert!(requests(&askers, urgency) <= askers.len());
        }
    }
}
