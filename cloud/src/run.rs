//! Builds the parts of `holdfast-cloud run` and runs them until SIGTERM.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use holdfast_common::{process, relay, tls};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::admin::Admin;
use crate::apiserver::ApiServer;
use crate::controllers::{ADDONS, Addon, Autonomy, JoinedNodes, Limits, NodeLabels, NodeNames};
use crate::discovery;
use crate::dynamic::{Access, Controller, Recheck, Sharing};
use crate::hub::{Arrivals, ConditionCount, Hub, Members, Orphans, Reporter};
use crate::identity::ca;
use crate::identity::watch::{self, Observer};
use crate::metrics::Metrics;
use crate::replicas::Replicas;
use crate::tunnel::{self, Tunnel};

pub struct Settings {
    pub namespace: String,
    pub listen: SocketAddr,
    pub admin_listen: SocketAddr,
    pub recheck_interval: Duration,
    pub shared_reviews: Sharing,
    pub autonomy: bool,
    pub dns_domain: Option<String>,
    pub tunnel: Option<tunnel::Settings>,
}

pub async fn run(config: kube::Config, settings: Settings) -> anyhow::Result<()> {
    let terminated = process::termination()?;
    let listener = process::listen(settings.listen, "--listen")?;
    let admin_listener = process::listen(settings.admin_listen, "--admin-listen")?;
    let api = ApiServer::new(config)?;
    let metrics = Arc::new(Metrics::new());
    let admin = Arc::new(Admin::new(metrics.clone()));
    let _admin = AbortOnDropHandle::new(tokio::spawn(admin.clone().serve(admin_listener)));

    let draining = CancellationToken::new();
    tokio::spawn({
        let (draining, admin) = (draining.clone(), admin.clone());
        async move {
            terminated.await;
            tracing::info!("draining");
            admin.set_ready(false);
            draining.cancel();
        }
    });

    let client = api.client();
    let Some(ca) = draining.run_until_cancelled(ca::wait(&client, &settings.namespace)).await else { return Ok(()) };
    let (ca, members) = (ca?, Arc::new(Members::new(client.clone())));
    let unready = Arc::new(ConditionCount::not_offline_ready(metrics.nodes_not_offline_ready.clone()));
    let low_on_disk = Arc::new(ConditionCount::low_on_disk(metrics.nodes_low_on_disk.clone()));
    let edges_namespace = format!("{}-edges", settings.namespace);
    let joined = Arc::new(JoinedNodes::default());
    let node_names = Arc::new(NodeNames::new(api.clone(), joined.clone()));
    let limits = if settings.autonomy { Limits::Lifted } else { Limits::PutBack };
    let mut background = JoinSet::new();
    background.spawn(node_names.clone().run());
    background.spawn(NodeLabels::new(api.clone(), &edges_namespace, joined.clone(), node_names.clone()).run());
    background.spawn(Autonomy::new(client.clone(), limits, joined.clone()).run());
    for name in ADDONS {
        background.spawn(Addon { name, client: client.clone() }.run());
    }
    let observers: Vec<Arc<dyn Observer>> = vec![members.clone(), unready, low_on_disk, joined];
    background.spawn(watch::follow(client.clone(), observers));
    let replicas = enlist(&api, &settings).await?;
    background.spawn(replicas.clone().run());
    let (reporter, reporting) = Reporter::new(client.clone(), members.clone(), replicas.name.clone());
    background.spawn(reporting);
    let arrivals = Arc::new(Arrivals::new(members.clone(), replicas.clone(), reporter.clone()));
    background.spawn(arrivals.clone().run());
    let nodes = kube::Api::all(client);
    background.spawn(
        Orphans { nodes, members: members.clone(), replicas: replicas.clone(), reporter: reporter.clone() }.run(),
    );
    let (discovery, discovering) = discovery::follow(api.clone());
    background.spawn(discovering);

    let mut tunnel = None;
    if let Some(of_tunnel) = settings.tunnel {
        let cluster = (api.clone(), &*settings.namespace);
        let (built, listener) =
            Tunnel::build(of_tunnel, cluster, &ca, (members.clone(), replicas.clone()), metrics.clone()).await?;
        background.spawn(tunnel.insert(built).clone().run(listener));
    }

    let access =
        Access::new(api.clone(), &edges_namespace, settings.shared_reviews, Recheck(settings.recheck_interval));
    let hub = Hub {
        tls: Arc::new(tls::hub_config(&ca)?).into(),
        tunnel_address: tunnel.as_ref().map(|tunnel| tunnel.address),
        edges_namespace,
        controller: Arc::new(Controller::new(api.clone(), access, metrics.clone())),
        recheck_interval: settings.recheck_interval,
        dns_domain: settings.dns_domain,
        api,
        members,
        node_names,
        reporter,
        arrivals,
        backlog: Default::default(),
        discovery,
        metrics,
        draining,
    };
    admin.set_ready(true);
    tracing::info!(address = %listener.local_addr()?, "the hub listens");
    Arc::new(hub).serve(listener).await;
    relay::end_sessions().await;
    replicas.leave().await;
    Ok(())
}

/// Once it resolves, the other replicas can find this one. So it comes before any edge is let in.
async fn enlist(api: &ApiServer, settings: &Settings) -> anyhow::Result<Arc<Replicas>> {
    let address = settings.tunnel.as_ref().map(|tunnel| tunnel.replica_address);
    let replicas = Replicas::new(api, &settings.namespace, address)?;
    let renewed = replicas.renew().await.context("cannot write this replica's Lease; is the chart up to date?");
    // Without a tunnel, only the link that statuses show depends on it.
    if address.is_some() {
        renewed?;
    }
    Ok(replicas.into())
}
