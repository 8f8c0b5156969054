//! What the hub keeps in order in the cluster for the nodes of edges.

mod autonomy;

pub use self::autonomy::Autonomy;
