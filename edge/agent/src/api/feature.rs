//! What a feature hands the agent. `features/` and `node/` implement it, and nothing else knows what they are.

use std::sync::Arc;

use futures::future::{self, BoxFuture, FutureExt};
use holdfast_proto::wire::{EdgeReport, Reply};
use holdfast_replica::auth::Caller;

use super::request::ApiRequest;
use super::respond::Response;
use crate::authz::{Attributes, PermitUser};
use crate::serve::server::Server;
use crate::status::{Hold, Status};

/// A handler's answer, or `None` to leave the request to the next handler.
pub type Handled = Result<Option<Response>, Reply>;

/// A part of the agent that the plain replica does not need. It starts its own controllers when it is built.
pub trait Feature: Send + Sync {
    /// Answers a request, if it is the feature's. Features are asked in order, before the replica and the cloud.
    fn handle<'a>(&'a self, _server: &'a Arc<Server>, _request: &'a ApiRequest<'a>) -> BoxFuture<'a, Handled> {
        future::ok(None).boxed()
    }

    /// Adds what it lets a caller do while the link is down. Access reviews are answered from that.
    fn add_rights(&self, _caller: &Caller, _rights: &mut Vec<Attributes>) {}

    /// Fills in its part of `holdfast-edge status`.
    fn add_status<'a>(&'a self, _status: &'a mut Status) -> BoxFuture<'a, ()> {
        future::ready(()).boxed()
    }

    /// Whether it knows its part of the report yet. Until all features do, the `EdgeNode` stays as it is.
    fn can_report(&self) -> bool {
        true
    }

    /// Fills in its part of what the `EdgeNode` shows. It is called every few seconds.
    fn add_report(&self, _report: &mut EdgeReport) {}

    /// Gives a hold that keeps the agent from being swapped. It may wait for the disk.
    fn hold(&self) -> Option<Hold> {
        None
    }

    /// Brings its metrics up to date, before a scrape.
    fn update_metrics(&self) {}

    /// Gives itself, if it needs permits that are to be asked for ahead of an outage.
    fn as_permit_user(self: Arc<Self>) -> Option<Arc<dyn PermitUser>> {
        None
    }

    /// Saves what it has only in memory, before the agent exits.
    fn stop(&self) -> BoxFuture<'_, ()> {
        future::ready(()).boxed()
    }

    /// Erases all that it has from the cluster, for an edge that is revoked. The replica and the permits are gone by
    /// then.
    fn erase(&self) -> BoxFuture<'_, ()> {
        future::ready(()).boxed()
    }
}
