//! When to ping, and when to give a connection up.
//!
//! Pings are most of what an idle edge costs on a metered line. So they are rare, and an answered request stands in for
//! one.

use std::time::Duration;

use tokio::time::Instant;

/// With [`PONG_TIMEOUT`] it stays under a minute. So it does under the idle timeout of usual load balancers.
const PING_INTERVAL: Duration = Duration::from_secs(45);
const PONG_TIMEOUT: Duration = Duration::from_secs(12);
/// The shortest time between the pings of those who wait.
pub const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// What the keepalive asks for at a given moment.
#[derive(Debug, PartialEq)]
pub enum Due {
    Nothing,
    Ping,
    GiveUp,
}

/// A connection's signs of life, and its unanswered pings.
pub struct Keepalive {
    /// When anything last arrived.
    pub heard: Instant,
    /// A read has waited in vain since.
    pub is_silent: bool,
    /// When both directions were last known to work.
    proven: Instant,
    pinged: Instant,
    /// The first probe since anything arrived. Its pong may be far back in a queue, so other frames answer it too.
    unanswered: Option<Instant>,
    /// A ping that only its pong answers.
    awaits_proof: Option<Instant>,
}

impl Keepalive {
    /// Starts with a connection that is known to work at `now`.
    pub fn new(now: Instant) -> Self {
        Self { heard: now, is_silent: false, proven: now, pinged: now, unanswered: None, awaits_proof: None }
    }

    /// Notes that something has arrived.
    pub fn hear(&mut self, now: Instant) {
        (self.heard, self.is_silent, self.unanswered) = (now, false, None);
    }

    /// Notes a pong, which proves that both directions work.
    pub fn note_pong(&mut self, now: Instant) {
        (self.proven, self.awaits_proof) = (now, None);
    }

    /// Notes that the cloud has replied to a request that left at `sent`.
    pub fn note_reply(&mut self, sent: Instant) {
        self.proven = self.proven.max(sent);
    }

    /// Notes that someone waits. True if a ping is to be sent for them.
    pub fn probe(&mut self, now: Instant) -> bool {
        let is_due = now >= self.pinged + PROBE_INTERVAL;
        if is_due {
            self.pinged = now;
            self.unanswered.get_or_insert(now);
        }
        is_due
    }

    /// Says what is to be done now. A ping that it asks for counts as sent.
    pub fn due(&mut self, now: Instant) -> Due {
        if [self.unanswered, self.awaits_proof].into_iter().flatten().any(|since| now >= since + PONG_TIMEOUT) {
            return Due::GiveUp;
        }
        if self.awaits_proof.is_none() && now >= self.proven + PING_INTERVAL {
            (self.pinged, self.awaits_proof) = (now, Some(now));
            return Due::Ping;
        }
        Due::Nothing
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which something is due, up to the end of the connection. `each_second` has its turn first.
    fn run(mut each_second: impl FnMut(&mut Keepalive, u64, Instant)) -> Vec<(u64, Due)> {
        let start = Instant::now();
        let (mut keepalive, mut all) = (Keepalive::new(start), Vec::new());
        for second in 1..200 {
            let now = start + Duration::from_secs(second);
            each_second(&mut keepalive, second, now);
            match keepalive.due(now) {
                Due::Nothing => {}
                Due::Ping => all.push((second, Due::Ping)),
                Due::GiveUp => return all.into_iter().chain([(second, Due::GiveUp)]).collect(),
            }
        }
        all
    }

    #[test]
    fn what_only_arrives_does_not_keep_a_connection() {
        assert_eq!(run(|keepalive, _, now| keepalive.hear(now)), [(45, Due::Ping), (57, Due::GiveUp)]);
    }

    #[test]
    fn a_probe_that_is_stuck_in_a_queue_ends_no_connection_that_carries_frames() {
        let busy = |keepalive: &mut Keepalive, second, now| {
            keepalive.hear(now);
            keepalive.probe(now);
            if second % 30 == 0 {
                keepalive.note_pong(now);
            }
        };
        assert_eq!(run(busy), []);
    }

    #[test]
    fn leases_stand_in_for_pings_and_one_that_is_lost_ends_the_connection_soon() {
        let renew = |keepalive: &mut Keepalive, second, now| match second {
            20 | 40 | 60 | 80 => keepalive.note_reply(now),
            101.. => _ = keepalive.probe(now),
            _ => {}
        };
        assert_eq!(run(renew), [(113, Due::GiveUp)]);
    }
}
