//! The frames of pulls.

use std::fmt;

pub use super::payload::Form;
pub use super::pull::What as Wish;
pub use super::pull_failure::Cause;
pub use super::pulled::What as Answer;
use super::{Pull, PullFailure};

impl PullFailure {
    /// Makes a failure, with a message for people.
    pub fn new(cause: Cause, message: impl fmt::Display) -> Self {
        Self { cause: cause.into(), message: message.to_string(), retry_after: 0 }
    }

    /// Makes a failure that says nothing of the image, and may pass.
    pub fn unavailable(message: impl fmt::Display) -> Self {
        Self::new(Cause::Unavailable, message)
    }
}

impl fmt::Display for PullFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for PullFailure {}

impl fmt::Debug for Pull {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a pull of {}", self.image)
    }
}
