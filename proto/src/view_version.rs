//! The versions that a view of the cluster makes. They lie in a range that no cluster reaches, so neither the edge
//! nor the apiserver can take one for the cluster's. `docs/reference/local-view.md` has what follows from that for
//! clients.

use std::ops::Range;

use crate::Version;

/// It is above the nanosecond timestamps that some clusters use as versions, and fits Go's `int64`.
const RANGE: Range<Version> = 9_000_000_000_000_000_000..9_200_000_000_000_000_000;
/// The range has room for tens of millions of these.
const LONGEST_GAP: Version = 1 << 32;

/// Whether a view has made `version`: this one, an earlier one or another edge's.
pub fn is_view_version(version: Version) -> bool {
    RANGE.contains(&version)
}

/// Gives the version at which a new view starts. It is random, since nothing may be left of earlier views to count on
/// from.
pub fn first() -> Version {
    fastrand::u64(RANGE.start..RANGE.start.midpoint(RANGE.end))
}

/// Gives a version that stands for a content, by its hash. It is for a view that keeps no log.
pub fn of_hash(hash: u64) -> Version {
    RANGE.start + hash % (RANGE.end - RANGE.start)
}

/// Gives a version far past `last`. A store that was put back to an older state has served the next few already.
pub fn after_gap(last: Version) -> Version {
    last + fastrand::u64(1..LONGEST_GAP)
}
