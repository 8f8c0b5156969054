//! Which waiting Events are put off, so that one writer's or one namespace's trouble holds up no other. It has no clock.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::queue::{Serial, Waiting};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(150);
/// An Event on which the apiserver fails so often is not retried for ever.
const MAX_FAILURES: u32 = 10;

#[derive(Default)]
struct Retry {
    until: Option<Instant>,
    attempts: u32,
    /// The Event that the apiserver has last failed on, and how often.
    failures: (Serial, u32),
}

/// By writer and namespace.
#[derive(Default)]
pub struct Retries(BTreeMap<(String, String), Retry>);

/// It doubles with each attempt. A random part keeps a fleet from coming back in step.
pub fn pause(attempts: u32) -> Duration {
    (FIRST_RETRY * (1 << attempts.min(8))).min(LONGEST_RETRY).mul_f32(1.0 + fastrand::f32())
}

fn key(waiting: &Waiting) -> (String, String) {
    (waiting.writer.clone(), waiting.event.metadata.namespace.clone())
}

impl Retries {
    pub fn is_due(&self, writer: &str, namespace: &str, now: Instant) -> bool {
        self.0.get(&(writer.into(), namespace.into())).and_then(|it| it.until).is_none_or(|until| until <= now)
    }

    pub fn put_off(&mut self, waiting: &Waiting, now: Instant) {
        let retry = self.0.entry(key(waiting)).or_default();
        (retry.until, retry.attempts) = (Some(now + pause(retry.attempts)), retry.attempts.saturating_add(1));
    }

    /// True if that was once too often.
    pub fn note_failure(&mut self, serial: Serial, waiting: &Waiting) -> bool {
        let failures = &mut self.0.entry(key(waiting)).or_default().failures;
        *failures = (serial, if failures.0 == serial { failures.1 + 1 } else { 1 });
        failures.1 >= MAX_FAILURES
    }

    pub fn end(&mut self, waiting: &Waiting) {
        self.0.remove(&key(waiting));
    }

    /// On a new connection all are tried at once. Their failures still count.
    pub fn start_over(&mut self) {
        self.0.values_mut().for_each(|it| (it.until, it.attempts) = (None, 0));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_retry_is_of_one_writer_and_its_failures_outlast_a_connection() {
        let (mut retries, now, waiting) = (Retries::default(), Instant::now(), Waiting::default());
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
