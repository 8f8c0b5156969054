//! What the engine is told and asked, and what it answers.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use holdfast_proto::Version;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::{Credential, Failure, Frame, Passed, Reply, Verb};
use tokio::sync::oneshot;

use super::catalog::Subscription;
use super::view::Derivation;
use crate::auth::{Caller, Issued, Token, TokenHash};
use crate::store::rows::SubscriptionId;

/// Something that the engine is told or asked.
pub enum Input {
    Connected,
    /// Nothing had been heard from the cloud for this long.
    Disconnected {
        silent_for: Duration,
    },
    Frame(Frame),
    Ask(Ask, oneshot::Sender<Outcome>),
    /// This much time has passed.
    Tick(Duration),
    /// A reader found damage in a subscription.
    Damaged(SubscriptionId),
    /// With whom to tell once it is on disk.
    Command(Command, oneshot::Sender<()>),
}

/// A change that does not come from an Application.
pub enum Command {
    OpenApi {
        name: String,
        reply: Reply,
    },
    Token(Token),
    RetireToken(TokenHash),
    /// The reply to the TokenRequest with this hash, or that it is now refused.
    Issued([u8; 32], Option<Issued>),
    /// The objects with these UIDs are gone, and the tokens that were bound to them go too.
    ForgetTokensOfPods(BTreeSet<String>),
    /// The pods with these UIDs, and no others, go on running although the cluster has deleted them.
    HoldPods(BTreeSet<String>),
    /// The apiserver has refused a read that was forwarded.
    Denied(Ask, Failure),
    /// The view goes by this from now on. Without one, it comes to equal its source and then ends.
    Derive(Option<Arc<dyn Derivation>>),
    /// Changes nothing; it is there to be waited for.
    AllSoFar,
    /// The edge is no longer the one that all this was granted to.
    EraseAll,
}

/// What a read needs from the cloud.
#[derive(Debug, Clone, PartialEq)]
pub struct Ask {
    pub need: Need,
    pub caller: Caller,
    pub credential: Credential,
    pub verb: Verb,
    pub scope: Arc<Scope>,
}

/// What must happen before a read can go on.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Need {
    /// A grant, and a subscription that covers the scope.
    Follow,
    /// `version` is one that the subscription is short of, or 0.
    Barrier { subscription: SubscriptionId, version: Version },
}

/// The engine's answer to an `Ask`.
#[derive(Debug, Clone)]
pub enum Outcome {
    /// The catalog has changed.
    LookAgain,
    /// With the barrier's subscription as it was at that moment.
    Passed(Passed, Arc<Subscription>),
    Rejected(Failure),
}

impl From<Failure> for Outcome {
    fn from(why: Failure) -> Self {
        Self::Rejected(why)
    }
}
