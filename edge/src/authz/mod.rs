//! What callers may do beside reading the replica: the apiserver's decisions, kept for an outage.

pub mod authorizer;
pub mod permits;
pub mod prefetched;
pub mod review;
