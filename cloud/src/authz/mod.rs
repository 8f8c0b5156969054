//! Finds out from the apiserver what a caller may read. `grant` has the rules, without sockets or clocks.

pub(crate) mod access;
pub mod grant;
pub(crate) mod review;
pub(crate) mod wider;

pub(crate) use self::access::{Access, Recheck, Sharing};
