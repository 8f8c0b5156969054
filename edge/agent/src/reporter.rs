//! Tells the hub what the `EdgeNode` is to show: the pods' health, the outbox and the link's bytes.
//!
//! Each report costs the link a packet and the cluster a write, so only news is told at once.

use std::sync::Arc;
use std::time::Duration;

use holdfast_proto::wire::{Backlog, Body, EdgeReport, traffic};
use tokio::time::Instant;

use crate::api::Feature;
use crate::controller::{Action, Controller, Trigger, on_link};
use crate::link::Link;

/// The shortest time between two reports of counts.
const PAUSE: Duration = Duration::from_secs(15);
/// A small change of the outbox waits for this long.
const OUTBOX_PERIOD: Duration = Duration::from_secs(300);
/// And one of the bytes for this long.
const TRAFFIC_PERIOD: Duration = Duration::from_secs(1800);

/// The controller that sends the reports.
pub struct Reporter {
    link: Link,
    features: Vec<Arc<dyn Feature>>,
    /// As it was at the last call.
    outbox: Backlog,
    /// What the hub was last told, when, and on which connection.
    told: Option<(EdgeReport, Instant, u64)>,
}

fn counts(outbox: Option<Backlog>) -> [u64; 4] {
    let Backlog { messages, statuses, events, set_aside } = outbox.unwrap_or_default();
    [messages, statuses, events, set_aside]
}

/// What passes through within moments does not wait.
fn lasting(before: Backlog, now: Backlog) -> Backlog {
    Backlog {
        messages: now.messages.min(before.messages),
        statuses: now.statuses.min(before.statuses),
        events: now.events.min(before.events),
        ..now
    }
}

fn is_due(told: &EdgeReport, now: &EdgeReport, since: Duration) -> bool {
    let month_and_bytes =
        |it: &EdgeReport| it.traffic.map_or((0, 0), |it| (it.month, it.bytes.unwrap_or_default().total()));
    let ((old_month, old_bytes), (month, bytes)) = (month_and_bytes(told), month_and_bytes(now));
    let has_moved =
        counts(told.outbox).into_iter().zip(counts(now.outbox)).any(|(old, new)| old.abs_diff(new) > old / 10);
    let has_news = has_moved || month != old_month || traffic::is_news(old_bytes, bytes, since);
    told.pods != now.pods
        || (has_news && since >= PAUSE)
        || (told.outbox != now.outbox && since >= OUTBOX_PERIOD)
        || since >= TRAFFIC_PERIOD
}

impl Reporter {
    /// Makes one that asks each of the features.
    pub fn new(link: Link, features: Vec<Arc<dyn Feature>>) -> Self {
        Self { link, features, outbox: Backlog::default(), told: None }
    }
}

impl Controller for Reporter {
    const NAME: &str = "report to the hub";
    /// A node knows its pods' health by then.
    const DEBOUNCE: Duration = Duration::from_secs(5);

    fn triggers(&self) -> Vec<Trigger> {
        vec![on_link(&self.link)]
    }

    async fn reconcile(&mut self) -> anyhow::Result<Action> {
        if self.link.current_terms().is_none() {
            return Ok(Action::AwaitChange);
        }
        if !self.features.iter().all(|feature| feature.can_report()) {
            return Ok(Action::Requeue(Duration::ZERO));
        }
        let mut report = EdgeReport::default();
        self.features.iter().for_each(|feature| feature.add_report(&mut report));
        let outbox = report.outbox.unwrap_or_default();
        let connection = self.link.connection_count();
        let told = self.told.as_ref().filter(|(.., on)| *on == connection);
        // After an outage all of it has waited.
        report.outbox = Some(if told.is_some() { lasting(self.outbox, outbox) } else { outbox });
        self.outbox = outbox;
        if told.is_none_or(|(told, at, _)| is_due(told, &report, at.elapsed()))
            && self.link.tell(Body::EdgeReport(report.clone()))
        {
            self.told = Some((report, Instant::now(), connection));
        }
        Ok(Action::Requeue(Duration::ZERO))
    }
}

#[cfg(test)]
mod tests {
    use holdfast_proto::wire::{LinkBytes, MonthlyTraffic};

    use super::*;

    /// Counts the reports of a day, and gives by how much the last one is off at worst.
    fn day(bytes_an_hour: u64) -> (u32, f64) {
        let report = |second| {
            let bytes = LinkBytes { sync: 5_000_000 + bytes_an_hour * second / 3600, ..LinkBytes::default() };
            EdgeReport { traffic: Some(MonthlyTraffic { month: 1, bytes: Some(bytes) }), ..EdgeReport::default() }
        };
        let bytes = |second| report(second).traffic.unwrap().bytes.unwrap().total() as f64;
        let (mut told_at, mut reports, mut error) = (0, 0, 0_f64);
        for second in (0..=86_400).step_by(5) {
            if is_due(&report(told_at), &report(second), Duration::from_secs(second - told_at)) {
                (told_at, reports) = (second, reports + 1);
            }
            error = error.max(1.0 - bytes(told_at) / bytes(second));
        }
        (reports, error)
    }

    #[test]
    fn an_idle_edge_reports_twice_an_hour_and_a_busy_one_keeps_the_count_close() {
        assert_eq!([day(10_000).0, day(250_000).0], [48, 48]);
        assert!([70_000, 1_000_000, 20_000_000].into_iter().all(|rate| day(rate).1 < 0.02));
    }
}
