//! The paths and names of the first release, for programs that were written against it.

pub use crate::api::{fields, json, labels, object, scope, selectable, status};
pub use crate::sync::{delta, digest, transfer};

pub mod table {
    pub use crate::api::table::*;

    #[deprecated = "use `Kinds::age_column`"]
    pub fn age_column(kinds: &crate::wire::Kinds) -> Option<usize> {
        kinds.age_column()
    }
}
