//! Which edge is connected to which replica, and what its `EdgeNode` says of that.

mod arrivals;
mod connection_list;
pub mod members;
mod orphans;
pub mod outlook;
pub mod replicas;
mod report;
pub mod seats;
mod switch;

pub use self::arrivals::Arrivals;
pub use self::members::Members;
pub use self::orphans::Orphans;
pub use self::outlook::ConditionCount;
pub use self::report::Reporter;
