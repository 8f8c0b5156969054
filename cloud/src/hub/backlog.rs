//! Paces what edges have kept during an outage, so that a fleet that returns at once does not flood the apiserver.

use std::time::Duration;

use holdfast_proto::wire::Failure;
use parking_lot::Mutex;
use tokio::time::Instant;

/// At most 50 a second, from all edges of this replica.
const SPACING: Duration = Duration::from_millis(20);
/// An edge that would wait longer is told to come back. Its pauses then grow, and the crowd thins.
const LONGEST_WAIT: Duration = Duration::from_millis(500);

/// The pace of backlogs at this replica. It holds the first turn that nobody has.
#[derive(Default)]
pub struct Backlog(Mutex<Option<Instant>>);

impl Backlog {
    /// Takes the next turn, and gives the time at which the request may go to the apiserver.
    pub fn turn(&self, now: Instant) -> Result<Instant, Failure> {
        let mut free = self.0.lock();
        let turn = free.map_or(now, |free| free.max(now));
        if turn > now + LONGEST_WAIT {
            return Err(Failure::limit("many edges are sending what they have kept; try again later"));
        }
        *free = Some(turn + SPACING);
        Ok(turn)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crowd_gets_spaced_turns_or_none() {
        let (backlog, now) = (Backlog::default(), Instant::now());
        let turns: Vec<_> = (0..10_000).filter_map(|_| backlog.turn(now).ok()).collect();
        assert_eq!(turns, (0..=25).map(|place| now + SPACING * place).collect::<Vec<_>>());
        assert_eq!(backlog.turn(now + Duration::from_secs(1)), Ok(now + Duration::from_secs(1)));
    }
}
