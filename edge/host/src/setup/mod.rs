//! `join` and `reset`.
//!
//! `join` looks at the device (`device`) and asks the hub, finds all that is wrong (`faults`), and works out what the
//! device should have (`plan`). It notes how things were (`journal`) before it changes them, and `reset` goes by that.

mod containerd_config;
mod device;
mod faults;
mod join;
mod journal;
mod kubelet_config;
mod mirror_config;
mod own_node;
mod plan;
mod reset;

pub use self::join::{Wish, join};
pub use self::kubelet_config::{Taint, host_name, kubelet_config};
pub use self::reset::reset;
