//! How many chunks may be on their way when one of a bulk stream is sent. It keeps the link's queue short, so that a
//! keystroke does not wait behind a copy.

use std::time::{Duration, Instant};

const SIZES: std::ops::RangeInclusive<usize> = 2..=super::MAX_IN_FLIGHT;
const FIRST: usize = 4;
/// On a link with a long round trip it is half of that, or too little would be sent.
const TOLERATED_DELAY: Duration = Duration::from_millis(150);
/// After this the link may be another.
const IDLE: Duration = Duration::from_secs(1);

/// The limit on unacknowledged chunks that holds for bulk streams.
pub struct BulkWindow {
    size: usize,
    /// When a chunk was last sent or acknowledged.
    last_used: Option<Instant>,
}

impl Default for BulkWindow {
    fn default() -> Self {
        Self { size: FIRST, last_used: None }
    }
}

impl BulkWindow {
    /// Whether a bulk chunk may leave while `in_flight` chunks are on their way.
    pub fn has_room(&self, in_flight: usize) -> bool {
        in_flight < self.size
    }

    /// Notes that a bulk chunk has left. After a pause the window starts small again.
    pub fn note_sent(&mut self, now: Instant) {
        if self.last_used.replace(now).is_some_and(|last| now.saturating_duration_since(last) > IDLE) {
            self.size = self.size.min(FIRST);
        }
    }

    /// Adjusts the window to an acknowledgement. A chunk that had `ahead` others before it has taken `round_trip`,
    /// where one alone takes `best`.
    pub fn note_ack(&mut self, ahead: usize, round_trip: Duration, best: Duration, now: Instant) {
        self.last_used = Some(now);
        let (delay, tolerated) = (round_trip.saturating_sub(best), TOLERATED_DELAY.max(best / 2));
        // How many would have been in time, at this chunk's pace.
        let in_time = ((best + tolerated).div_duration_f32(round_trip) * (ahead + 1) as f32) as usize;
        // On a long link `in_time` would let it grow by half only, and each round trip there costs seconds.
        let is_far_from_full = tolerated > TOLERATED_DELAY && delay < tolerated / 4;
        // It doubles in each round trip, so it must stop at half. One that was not filled has proved nothing.
        if delay > tolerated {
            self.size = self.size.min(in_time);
        } else if delay < tolerated / 2 && ahead + 1 >= self.size / 2 && (self.size < in_time || is_far_from_full) {
            self.size += 1;
        }
        self.size = self.size.clamp(*SIZES.start(), *SIZES.end());
    }
}
