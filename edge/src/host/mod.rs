//! What only root can do on a device: `holdfast-edge host`, and the parts that it shares with `join` and `reset`.
//!
//! The agent tells the helper what the node's pods need (`server`). A loop for each concern then keeps the device so.

mod clock;
mod disk;
pub mod firewall;
pub mod hosts_file;
mod images;
mod inspection;
mod joined;
mod kubelet_settings;
pub mod network;
pub mod places;
pub mod pod_network;
mod resolvers;
mod run;
pub mod runtime;
mod server;
pub mod system;

pub use self::kubelet_settings::disk_settings;
pub use self::run::run;
