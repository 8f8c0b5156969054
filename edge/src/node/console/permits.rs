//! What the apiserver has last allowed callers to do with this node's pods. It holds while the link is down.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::call::{Action, Call};
use crate::auth::Caller;
use crate::serve::access::Attributes;

const FORMAT: u32 = 1;
const MAX_PERMITS: usize = 1024;

/// This is a file format.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Permit {
    /// As [`Caller::stored_name`] gives it.
    caller: String,
    action: Action,
    pub namespace: String,
    /// `None` for all pods of the namespace.
    pub pod: Option<String>,
}

impl Permit {
    /// Either allows the call. The wider comes first.
    pub fn both(caller: &Caller, call: &Call) -> [Self; 2] {
        let permit =
            |pod| Self { caller: caller.stored_name(), action: call.action, namespace: call.namespace.clone(), pod };
        [permit(None), permit(Some(call.pod.clone()))]
    }

    pub fn caller(&self) -> Caller {
        Caller::from_stored_name(&self.caller)
    }

    pub fn attributes(&self) -> Attributes {
        self.action.attributes(&self.namespace, self.pod.as_deref().unwrap_or_default())
    }
}

#[derive(Serialize, Deserialize)]
pub struct Permits {
    format: u32,
    permits: BTreeSet<Permit>,
}

impl Default for Permits {
    fn default() -> Self {
        Self { format: FORMAT, permits: BTreeSet::new() }
    }
}

impl Permits {
    pub fn from_file(bytes: &[u8]) -> anyhow::Result<Self> {
        let permits: Self = serde_json::from_slice(bytes)?;
        anyhow::ensure!(permits.format == FORMAT, "it has format {}, and this release knows {FORMAT}", permits.format);
        Ok(permits)
    }

    pub fn all(&self) -> &BTreeSet<Permit> {
        &self.permits
    }

    /// Takes in the apiserver's verdict. True if that changes anything.
    pub fn note(&mut self, permit: &Permit, is_allowed: bool) -> bool {
        // Any process on the device can act as the edge. With the link down, nothing could stop or record its shell.
        let may_be_kept = permit.action == Action::Log || permit.caller() != Caller::Edge;
        match is_allowed {
            true => may_be_kept && self.permits.len() < MAX_PERMITS && self.permits.insert(permit.clone()),
            false => self.permits.remove(permit),
        }
    }
}
