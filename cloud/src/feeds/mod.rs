//! Serves Applications and barriers: authorises each, finds its informer, and sends the edge what it lacks.
//!
//! [`application`], [`barrier`] and [`feed`] are the rules, without sockets or clocks. `driver` carries out the steps of
//! an Application.

pub(crate) mod applicant;
pub mod application;
pub mod barrier;
pub(crate) mod driver;
pub mod feed;
mod freshness;
mod plan;
mod probe;

use std::sync::Arc;

use crate::apiserver::ApiServer;
use crate::authz::Access;
use crate::informers::registry::Informers;
use crate::metrics::Metrics;
use crate::sites::watches::Sites;

/// What the Applications of all edges share: reviews, probes and informers.
pub(crate) struct Backend {
    pub access: Access,
    probes: probe::Probes,
    pub informers: Arc<Informers>,
    metrics: Arc<Metrics>,
}

impl Backend {
    /// Sets up a backend that has no informers yet.
    pub fn new(api: ApiServer, access: Access, sites: Arc<Sites>, metrics: Arc<Metrics>) -> Self {
        let informers = Arc::new(Informers::new(api.clone(), sites, metrics.clone()));
        Self { access, probes: probe::Probes::new(api), informers, metrics }
    }
}
