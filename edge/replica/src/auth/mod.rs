//! Who asks: callers, and the tokens by which the edge knows them. What they may read is in the replica's grants.

mod caller;
mod token;

pub use self::caller::{Account, Caller, Door};
pub use self::token::{Issued, Token, TokenHash, hash_of};
