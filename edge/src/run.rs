//! Builds the parts of `holdfast-edge run` and runs them until SIGTERM.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use holdfast_common::process;

use crate::data_dir::DataDir;
use crate::link::{Address, Dialer, Link, Membership, TokenSource};
use crate::metaserver::Metaserver;
use crate::pin::Pin;
use crate::replica::Replica;
use crate::replica::engine::{Engine, Keep};
use crate::store::{self, Store};

pub struct Settings {
    pub cloud: Address,
    pub node_name: String,
    pub token: Option<TokenSource>,
    pub data_dir: PathBuf,
    pub listen: SocketAddr,
    pub pins: Vec<Pin>,
}

pub async fn run(settings: Settings) -> anyhow::Result<()> {
    let terminated = process::termination()?;
    let data = DataDir::create(&settings.data_dir)?;
    let _lock = data.lock()?;
    let listener = process::listen(settings.listen, "--listen")?;
    let membership = Membership::load(data.clone(), settings.node_name, settings.token)?;
    let path = data.path(store::FILE_NAME);
    let engine = Store::open(&path).and_then(Engine::new).with_context(|| format!("cannot use {}", path.display()))?;
    let replica = Replica::spawn(engine)?;
    if !membership.has_joined() {
        // The edge may have stopped between being revoked and acting on it.
        replica.keep(Keep::Nothing).await;
    }

    let link = Link::new();
    let dialer = Dialer { cloud: settings.cloud, membership, link: link.clone(), replica: replica.clone() };
    let metaserver = Arc::new(Metaserver::new(replica.clone(), link.clone()));
    tracing::info!(address = %listener.local_addr()?, "the metaserver listens");
    tokio::spawn(metaserver.serve(listener));
    for pin in settings.pins {
        tokio::spawn(pin.follow(replica.clone(), link.clone()));
    }
    tokio::select! {
        refused = dialer.run() => return Err(refused),
        () = replica.keep_time() => anyhow::bail!("the replica has stopped"),
        () = terminated => tracing::info!("stopping"),
    }
    let _ = tokio::time::timeout(Duration::from_secs(2), replica.stop(link.silent_for())).await;
    Ok(())
}
