//! What the apiserver has last allowed callers to do with this node's pods. It holds while the link is down.

use std::collections::BTreeSet;

use holdfast_replica::auth::Caller;
use serde::{Deserialize, Serialize};

use super::call::{Action, Call};
use crate::authz::Attributes;

const FORMAT: u32 = 1;
const MAX_PERMITS: usize = 1024;
/// Each is put to admission again at every recheck.
const MAX_SESSIONS: usize = 128;
const MAX_SESSIONS_OF_CALLER: usize = 16;
const MAX_TARGET: usize = 8 << 10;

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

/// An exec, an attach or a port-forward, with all that admission can judge it by. This is a file format.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Session {
    /// As [`Caller::stored_name`] gives it.
    caller: String,
    pub namespace: String,
    pub pod: String,
    /// The apiserver's path and query.
    pub target: String,
}

impl Session {
    pub fn new(caller: &Caller, call: &Call) -> Self {
        let Call { namespace, pod, .. } = call;
        Self {
            caller: caller.stored_name(),
            namespace: namespace.clone(),
            pod: pod.clone(),
            target: call.target_in_cluster(),
        }
    }

    pub fn caller(&self) -> Caller {
        Caller::from_stored_name(&self.caller)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Permits {
    format: u32,
    permits: BTreeSet<Permit>,
    /// What admission has let through, the least recently used first.
    #[serde(default)]
    admitted: Vec<Session>,
}

impl Default for Permits {
    fn default() -> Self {
        Self { format: FORMAT, permits: BTreeSet::new(), admitted: Vec::new() }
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

    pub fn admitted(&self) -> &[Session] {
        &self.admitted
    }

    /// Keeps a session, in place of an older one if there is no room. True if it is new.
    pub fn admit(&mut self, session: &Session) -> bool {
        if session.caller() == Caller::Edge || session.target.len() > MAX_TARGET {
            return false;
        }
        let is_new = !self.withdraw(session);
        let is_callers = |other: &Session| other.caller == session.caller;
        if self.admitted.iter().filter(|it| is_callers(it)).count() >= MAX_SESSIONS_OF_CALLER
            && let Some(oldest) = self.admitted.iter().position(is_callers)
        {
            self.admitted.remove(oldest);
        } else if self.admitted.len() >= MAX_SESSIONS {
            self.admitted.remove(0);
        }
        self.admitted.push(session.clone());
        is_new
    }

    /// True if it was kept.
    pub fn withdraw(&mut self, session: &Session) -> bool {
        let place = self.admitted.iter().position(|other| other == session);
        place.map(|place| self.admitted.remove(place)).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_without_sessions_opens() {
        let file = r#"{"format":1,"permits":[{"caller":"edge","action":"log","namespace":"a","pod":null}]}"#;
        let permits = Permits::from_file(file.as_bytes()).unwrap();
        assert_eq!((permits.all().len(), permits.admitted()), (1, &[][..]));
    }

    #[test]
    fn a_callers_new_sessions_push_out_its_own_least_used() {
        let session = |caller: &str, number: usize| Session {
            caller: format!("account {caller}"),
            namespace: "n".into(),
            pod: "p".into(),
            target: number.to_string(),
        };
        let mut permits = Permits::default();
        permits.admit(&session("other", 0));
        for number in 1..2 * MAX_SESSIONS {
            permits.admit(&session("busy", number));
            assert_eq!(permits.admit(&session("busy", 0)), number == 1);
        }
        assert_eq!(permits.admitted().len(), 1 + MAX_SESSIONS_OF_CALLER);
        assert_eq!(permits.admitted()[0], session("other", 0));
    }
}
