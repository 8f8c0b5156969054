//! How many chunks may be on their way. Enough to fill the link, and so few that a lease does not wait long behind them.

use std::time::{Duration, Instant};

const SIZES: std::ops::RangeInclusive<usize> = 2..=super::MAX_IN_FLIGHT;
/// How long chunks may queue in the network before fewer are sent.
const TOLERATED_DELAY: Duration = Duration::from_millis(600);
/// After this the link may be another.
const IDLE: Duration = Duration::from_secs(1);
/// Acknowledgements that come this close show a link on which a chunk too many costs little, or next to nothing.
const QUICK: Duration = Duration::from_millis(100);
const VERY_QUICK: Duration = Duration::from_millis(25);

/// A chunk that has not been acknowledged.
pub struct Flight {
    pub sent: Instant,
    /// How many others were on their way. With none, its round trip is the link's own.
    pub ahead: usize,
    pub is_bulk: bool,
}

/// The limit on unacknowledged chunks, which follows the round trip.
pub struct Window {
    size: usize,
    /// What the link takes when nothing of ours queues in it.
    best_round_trip: Duration,
    last_ack: Option<Instant>,
}

impl Default for Window {
    fn default() -> Self {
        Self { size: *SIZES.start(), best_round_trip: Duration::from_secs(60), last_ack: None }
    }
}

impl Window {
    /// Whether a chunk may leave while `in_flight` are on their way. After a pause the window starts small again.
    pub fn has_room(&mut self, in_flight: usize, now: Instant) -> bool {
        if in_flight == 0 && self.last_ack.take_if(|last| now.saturating_duration_since(*last) > IDLE).is_some() {
            self.size = *SIZES.start();
        }
        in_flight < self.size
    }

    /// Gives the link's round trip when nothing of ours queues in it.
    pub fn best_round_trip(&self) -> Duration {
        self.best_round_trip
    }

    /// Adjusts the window to the acknowledgement of a chunk.
    pub fn note_ack(&mut self, &Flight { sent, ahead, is_bulk }: &Flight, now: Instant) {
        let round_trip = now.saturating_duration_since(sent);
        self.best_round_trip = if ahead == 0 { round_trip } else { self.best_round_trip.min(round_trip) };
        let delay = round_trip - self.best_round_trip;
        let gap = self.last_ack.replace(now).map_or(Duration::MAX, |last| now.saturating_duration_since(last));
        if delay > TOLERATED_DELAY {
            // Not our own queue: the link has become slower. One chunk goes alone, to measure it anew.
            let is_slower = ahead < *SIZES.start() && self.size <= *SIZES.start() && gap < delay / 2;
            // On a long link a whole window of late chunks is on its way, and one less for each would leave none.
            let is_long = delay < self.best_round_trip;
            let in_time =
                (self.best_round_trip + TOLERATED_DELAY / 2).div_duration_f32(round_trip) * (ahead + 1) as f32;
            let floor = if is_long { self.size.min(in_time as usize) } else { 0 };
            self.size = if is_slower { 1 } else { (self.size - 1).max(floor).max(*SIZES.start()) };
            return;
        }
        let growth = match gap {
            _ if delay > TOLERATED_DELAY / 2 => 0,
            // Bulk chunks stay below it, and so say nothing of a wider one.
            _ if is_bulk && ahead + 1 < self.size / 2 => 0,
            _ if gap < VERY_QUICK => 2,
            // On a slow link one step must prove itself before the next.
            _ => usize::from(gap < QUICK || ahead + 1 >= self.size),
        };
        self.size = (self.size + growth).min(*SIZES.end());
    }
}
