//! Ledgers: databases for what the cloud cannot send again. They are apart from the replica, which may be thrown
//! away at any time.

mod database;
mod large;
mod persisted;

pub use self::database::{Entry, Ledger};
pub use self::large::Tally;
pub use self::persisted::{LedgerState, Persisted, Unwritten, erase};
