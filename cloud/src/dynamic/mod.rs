//! The dynamic controller: turns Applications into shared informers.
//!
//! [`application`], [`barrier`], [`grant`], [`feed`], [`cache`], [`follower`] and [`intake`] are the rules, without
//! sockets or clocks. `driver` carries out the steps of an Application, and `informer` those of a follower.

mod access;
pub(crate) mod applicant;
#[doc(hidden)]
pub mod application;
#[doc(hidden)]
pub mod barrier;
pub mod cache;
mod definition;
pub(crate) mod driver;
pub mod feed;
#[doc(hidden)]
pub mod follower;
#[doc(hidden)]
pub mod grant;
mod informer;
mod informers;
#[doc(hidden)]
pub mod intake;
mod letter;
mod mailbox;
mod plan;
mod quota;
mod rows;
mod source;
mod watch;

use std::sync::Arc;

use crate::apiserver::ApiServer;
use crate::metrics::Metrics;

pub(crate) struct Controller {
    access: access::Access,
    informers: Arc<informers::Informers>,
    metrics: Arc<Metrics>,
}

impl Controller {
    pub fn new(api: ApiServer, metrics: Arc<Metrics>) -> Self {
        let informers = Arc::new(informers::Informers::new(api.clone(), metrics.clone()));
        Self { access: access::Access::new(api), informers, metrics }
    }
}
