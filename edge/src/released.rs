//! The paths and names of the first release, for programs that were written against it. An enum is exported again and
//! not aliased, so that its variants can still be imported.

use std::collections::BTreeSet;

use tokio::sync::oneshot;

use crate::replica::Replica;
use crate::replica::input::{Command, Input};

pub mod in_replica {
    pub use crate::auth::Caller;
    pub use crate::replica::reading::{cursor, read};
}

pub mod in_catalog {
    pub use crate::auth::{Caller, TokenHash};
    #[deprecated = "use `FeedState`"]
    pub use crate::replica::catalog::FeedState as Following;
}

pub mod in_input {
    #[deprecated = "use `Command`"]
    pub use crate::replica::input::Command as Keep;
}

pub mod in_rows {
    pub use crate::auth::{Issued, Token};
    #[deprecated = "use `EntryKind`"]
    pub use crate::store::rows::EntryKind as Shelf;
}

#[expect(non_snake_case, reason = "it stands in for a variant")]
impl Input {
    #[deprecated = "use `Input::Command`"]
    pub fn Keep(command: Command, done: oneshot::Sender<()>) -> Self {
        Self::Command(command, done)
    }
}

#[expect(non_snake_case, reason = "it stands in for a variant")]
impl Command {
    #[deprecated = "use `Command::ForgetBoundTo`"]
    pub fn ForgetPods(pods: BTreeSet<String>) -> Self {
        Self::ForgetBoundTo(pods)
    }
}

impl Replica {
    #[deprecated = "use `Replica::carry_out`"]
    pub async fn keep(&self, command: Command) {
        self.carry_out(command).await;
    }
}
