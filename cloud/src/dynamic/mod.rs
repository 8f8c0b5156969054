//! The dynamic controller: turns Applications into shared informers.
//!
//! [`application`], [`barrier`], [`grant`], [`feed`], [`cache`], [`follower`] and [`intake`] are the rules, without
//! sockets or clocks. `driver` carries out the steps of an Application, and `informer` those of a follower.

mod access;
pub(crate) mod applicant;
pub mod application;
pub mod barrier;
pub mod cache;
mod callers;
mod census;
mod definition;
pub(crate) mod driver;
mod echo;
pub mod feed;
pub mod follower;
pub mod grant;
mod identities;
mod informer;
mod informers;
pub mod intake;
mod letter;
mod mailbox;
mod narrowing;
mod plan;
mod probe;
mod quota;
mod review;
mod rounds;
mod rows;
mod sighting;
mod source;
mod watch;
mod wider;

use std::sync::Arc;

use crate::apiserver::ApiServer;
use crate::metrics::Metrics;

pub(crate) use self::access::{Access, Recheck, Sharing};

pub(crate) struct Controller {
    access: Access,
    probes: probe::Probes,
    informers: Arc<informers::Informers>,
    metrics: Arc<Metrics>,
}

impl Controller {
    pub fn new(api: ApiServer, access: Access, metrics: Arc<Metrics>) -> Self {
        let informers = Arc::new(informers::Informers::new(api.clone(), metrics.clone()));
        Self { access, probes: probe::Probes::new(api), informers, metrics }
    }
}
