//! What callers may do beside reading the replica: the apiserver's decisions, kept for an outage.
//!
//! `review` asks the apiserver. The [`Authorizer`] keeps each yes as a [`Permit`], and the [`PermitRefresher`] asks for
//! permits before they are needed and checks them again.

mod authorizer;
mod permits;
mod prefetched;
mod refresher;
pub mod review;

pub use self::authorizer::{Allowed, Asker, Authorizer, Questions, Recheck, WatchPermit};
pub use self::permits::Permit;
pub use self::refresher::{PermitRefresher, PermitUser};
pub use self::review::Attributes;
