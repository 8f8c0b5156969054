//! What of the catalog is on disk.

pub(super) mod persist;
pub(super) mod withdrawals;
