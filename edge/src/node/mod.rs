//! What a stock kubelet needs of the edge, besides the API.

mod certificates;
mod keeper;
mod needs;

pub use self::certificates::{Certificates, kubeconfig};
pub use self::keeper::Keeper;
