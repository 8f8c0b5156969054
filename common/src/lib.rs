//! The I/O that the cloud and the edge share.

pub mod backoff;
pub mod connection;
pub mod disk;
pub mod metrics;
pub mod mux;
pub mod process;
pub mod proxy;
pub mod relay;
pub mod tasks;
pub mod tls;
