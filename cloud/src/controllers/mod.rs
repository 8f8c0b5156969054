//! What the hub keeps in order in the cluster for the nodes of edges.
//!
//! Every replica runs them all. Each write is the same from any replica, or names the version that it was made for.

mod addons;
mod autonomy;
mod joined;
mod node_labels;
mod node_names;
pub mod rollouts;
mod runner;

pub use self::addons::{ADDONS, Addon};
pub use self::autonomy::{Autonomy, Limits};
pub use self::joined::JoinedNodes;
pub use self::node_labels::NodeLabels;
pub use self::node_names::NodeNames;
pub(crate) use self::rollouts::Rollouts;
pub use self::runner::spawn;
