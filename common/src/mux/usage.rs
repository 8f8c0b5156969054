//! What the open streams of one connection may take.

use std::collections::BTreeMap;

use holdfast_proto::wire::Failure;

use super::MAX_HELD_BYTES;
use super::kind::{Kind, Opening, Role};

/// The number of open streams of each kind, and the bytes that they hold.
#[derive(Default)]
pub struct Usage {
    open: BTreeMap<(Role, Kind), usize>,
    bytes: usize,
}

/// One stream's part of the [`Usage`].
pub struct Share {
    of: (Role, Kind),
    bytes: usize,
}

impl Usage {
    /// Counts a new stream, unless that would pass a limit. `bytes` is the weight of its first frame, if the peer has
    /// sent that.
    pub fn admit(&mut self, role: Role, opening: &Opening, bytes: usize) -> Result<Share, Failure> {
        let mut share = Share { of: (role, opening.kind), bytes: 0 };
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

    /// Frees a stream's place and its bytes.
    pub fn give_back(&mut self, share: Share) {
        self.bytes -= share.bytes;
        self.open.entry(share.of).and_modify(|open| *open -= 1);
    }
}
