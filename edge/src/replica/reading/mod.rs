//! Reads: what each needs next, and how it gets its answer out of a subscription.

pub mod cursor;
pub mod read;
