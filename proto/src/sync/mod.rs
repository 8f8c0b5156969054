//! How little crosses the link: digests find what differs, deltas carry it, and transfers pace it.

pub mod delta;
pub mod digest;
pub mod transfer;
