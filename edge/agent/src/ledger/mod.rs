//! Ledgers: small databases for what the cloud cannot send again. They are apart from the replica, which may be thrown
//! away at any time.

mod database;
mod persisted;

pub use self::database::Entry;
pub use self::persisted::{LedgerState, Persisted, Unwritten, erase};
