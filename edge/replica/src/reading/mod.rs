//! Reads. [`read`] decides what one needs next, and where a watch resumes; [`cursor`] gets its answer out of a
//! subscription. Both run on the reader's side, from a catalog. `waiters` is the engine's side.

pub mod cursor;
pub mod read;
pub(super) mod waiters;
