//! Who may read what.

pub(super) mod room;
mod tokens;
