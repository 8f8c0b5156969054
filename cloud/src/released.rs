//! The paths of the first release, for programs that were written against it.

pub mod in_hub {
    pub use crate::identity::{ca, edge_node};
}
