//! What the open streams of one connection may take.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicUsize, Ordering};

use holdfast_proto::wire::Failure;

use super::MAX_HELD_BYTES;
use super::kind::{Kind, Opening, Role};

/// By how many bytes the windows of all streams may have grown together.
const MAX_GROWTH: usize = 32 << 20;
/// The same for all connections of this process, since a hub has thousands.
const MAX_TOTAL_GROWTH: usize = 128 << 20;
static TOTAL_GROWTH: AtomicUsize = AtomicUsize::new(0);
/// One stream gets this part of what the others have left, so windows get smaller as they get more.
const GROWTH_SHARES: usize = 32;

/// The number of open streams of each kind, and the bytes that they hold.
#[derive(Default)]
pub struct Usage {
    open: BTreeMap<(Role, Kind), usize>,
    bytes: usize,
    growth: usize,
}

/// One stream's part of the [`Usage`].
pub struct Share {
    of: (Role, Kind),
    bytes: usize,
    growth: usize,
}

impl Usage {
    /// Counts a new stream, unless that would pass a limit. `bytes` is the weight of its first frame, if the peer has
    /// sent that.
    pub fn admit(&mut self, role: Role, opening: &Opening, bytes: usize) -> Result<Share, Failure> {
        let mut share = Share { of: (role, opening.kind), bytes: 0, growth: 0 };
        let (most, what) = opening.kind.limit();
        let limit = if role == Role::Opener { most - opening.leaves_free } else { most };
        if self.open.get(&share.of).is_some_and(|&open| open >= limit) {
            return Err(Failure::limit(format!("this edge has {limit} {what} open, its limit")));
        }
        self.grow(&mut share, bytes)?;
        *self.open.entry(share.of).or_default() += 1;
        Ok(share)
    }

    /// Adds `bytes` to a stream's share, unless all together would hold too much.
    pub fn grow(&mut self, share: &mut Share, bytes: usize) -> Result<(), Failure> {
        if self.bytes + bytes > MAX_HELD_BYTES {
            return Err(Failure::limit(format!("this edge has {MAX_HELD_BYTES} bytes of requests open, its limit")));
        }
        self.bytes += bytes;
        share.bytes += bytes;
        Ok(())
    }

    /// Takes `bytes` off a stream's share.
    pub fn shrink(&mut self, share: &mut Share, bytes: usize) {
        self.bytes -= bytes;
        share.bytes -= bytes;
    }

    /// Chooses a stream's next window among the `possible` ones, as its kind and the other streams allow.
    pub fn resize_window(&mut self, share: &mut Share, possible: RangeInclusive<usize>) -> usize {
        let (first, largest) = share.of.1.window().into_inner();
        self.set_growth(share, 0);
        let left_in_process = MAX_TOTAL_GROWTH.saturating_sub(TOTAL_GROWTH.load(Ordering::Relaxed));
        let fair = first + MAX_GROWTH.saturating_sub(self.growth).min(left_in_process) / GROWTH_SHARES;
        let window = fair.min(largest).clamp(*possible.start(), *possible.end());
        self.set_growth(share, window - first);
        window
    }

    fn set_growth(&mut self, share: &mut Share, growth: usize) {
        let before = std::mem::replace(&mut share.growth, growth);
        self.growth = self.growth + growth - before;
        TOTAL_GROWTH.fetch_add(growth, Ordering::Relaxed);
        TOTAL_GROWTH.fetch_sub(before, Ordering::Relaxed);
    }

    /// Frees a stream's place and its bytes.
    pub fn give_back(&mut self, mut share: Share) {
        self.bytes -= share.bytes;
        self.set_growth(&mut share, 0);
        self.open.entry(share.of).and_modify(|open| *open -= 1);
    }
}

impl Drop for Usage {
    fn drop(&mut self) {
        TOTAL_GROWTH.fetch_sub(self.growth, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use holdfast_proto::wire::{Body, CONNECT_WINDOW, Connect, MAX_CONNECT_WINDOW};

    use super::*;

    fn edge_with_an_upload() -> (Usage, usize) {
        let (mut usage, opening) = (Usage::default(), Opening::of(&Body::Connect(Connect::default())).unwrap());
        let mut share = usage.admit(Role::Acceptor, &opening, 0).unwrap();
        let window = usage.resize_window(&mut share, 0..=usize::MAX);
        (usage, window)
    }

    #[test]
    fn the_windows_of_a_whole_fleet_stay_bounded() {
        let fleet: Vec<_> = (0..1000).map(|_| edge_with_an_upload()).collect();
        assert!(fleet.iter().map(|(_, window)| window - CONNECT_WINDOW).sum::<usize>() <= 128 << 20);
        drop(fleet);
        assert_eq!(edge_with_an_upload().1, MAX_CONNECT_WINDOW);
    }
}
