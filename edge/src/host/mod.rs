//! What only root can do on a device.

pub mod places;
pub mod runtime;
pub mod system;
