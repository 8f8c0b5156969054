//! The dynamic controller: turns Applications into shared informers.
//!
//! [`intake`], [`cache`] and [`feed`] are the sync logic, without sockets or clocks. The rest connects them to the apiserver
//! and to an edge.

mod access;
pub(crate) mod application;
pub(crate) mod barrier;
pub mod cache;
mod definition;
pub mod feed;
mod grant;
mod informer;
mod informers;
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
