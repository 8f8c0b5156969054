//! Which waiting items are put off, so that one writer's or one namespace's trouble holds up no other. It has no clock.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_common::backoff::Backoff;
use tokio::time::Instant;

use super::queue::{Header, Serial};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(150);
/// An item on which the apiserver fails so often is not retried for ever.
const MAX_FAILURES: u32 = 10;

struct Retry {
    until: Option<Instant>,
    backoff: Backoff,
    /// The item that the apiserver has last failed on, and how often.
    failures: (Serial, u32),
}

/// The retries of each writer in each namespace.
#[derive(Default)]
pub struct Retries(BTreeMap<(String, String), Retry>);

/// Makes the pauses between tries. A random part keeps a fleet from coming back in step.
pub fn backoff() -> Backoff {
    Backoff::new(FIRST_RETRY, LONGEST_RETRY).with_jitter()
}

impl Retries {
    /// Whether that writer's items in that namespace may be tried now.
    pub fn is_due(&self, writer: &str, namespace: &str, now: Instant) -> bool {
        self.0.get(&(writer.into(), namespace.into())).and_then(|it| it.until).is_none_or(|until| until <= now)
    }

    fn of(&mut self, Header { writer, namespace, .. }: &Header) -> &mut Retry {
        let first = || Retry { until: None, backoff: backoff(), failures: (0, 0) };
        self.0.entry((writer.clone(), namespace.clone())).or_insert_with(first)
    }

    /// Has an item wait, with all of its writer in its namespace.
    pub fn put_off(&mut self, item: &Header, now: Instant) {
        let retry = self.of(item);
        retry.until = Some(now + retry.backoff.pause());
    }

    /// Counts a failure of the apiserver. True if that was once too often.
    pub fn note_failure(&mut self, serial: Serial, item: &Header) -> bool {
        let failures = &mut self.of(item).failures;
        *failures = (serial, if failures.0 == serial { failures.1 + 1 } else { 1 });
        failures.1 >= MAX_FAILURES
    }

    /// Forgets the trouble of an item that has arrived.
    pub fn end(&mut self, item: Header) {
        self.0.remove(&(item.writer, item.namespace));
    }

    /// Has all tried at once, on a new connection. Their failures still count.
    pub fn start_over(&mut self) {
        for retry in self.0.values_mut() {
            retry.until = None;
            retry.backoff.reset();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_retry_is_of_one_writer_and_its_failures_outlast_a_connection() {
        let (mut retries, now) = (Retries::default(), Instant::now());
        let waiting = Header { writer: String::new(), namespace: String::new(), has_arrived: false };
        for attempt in 1..=MAX_FAILURES {
            assert_eq!(retries.note_failure(7, &waiting), attempt == MAX_FAILURES);
            retries.put_off(&waiting, now);
            assert!(!retries.is_due("", "", now) && retries.is_due("", "", now + 2 * LONGEST_RETRY));
            assert!(retries.is_due("other", "", now) && retries.is_due("", "other", now));
            retries.start_over();
        }
        assert!(!retries.note_failure(8, &waiting));
    }
}
