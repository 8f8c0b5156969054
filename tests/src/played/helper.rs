//! Plays a root helper that pulls images at once. One with `missing` in its name does not exist.

use std::collections::BTreeSet;
use std::sync::Arc;

use holdfast_agent::host_api::{self, Download, ImageState, Reply, Request, Staged};
use parking_lot::Mutex;
use tokio::net::UnixListener;

use super::Record;
use crate::edge::Setup;

/// Answers requests to stage images for ever, and fails any other.
pub fn play(setup: &Setup, record: Arc<Mutex<Record>>, is_stuck: Arc<Mutex<bool>>) -> impl Future<Output = ()> + use<> {
    let (listener, node) = (UnixListener::bind(setup.data.join(host_api::SOCKET)).unwrap(), setup.name.clone());
    let mut pulled = BTreeSet::new();
    let mut answer = move |request| -> Reply<Staged> {
        let Ok(Request::Stage(staging)) = request else { return Err("it is only played".into()) };
        let record = record.lock();
        pulled.extend(record.starts.get(&node).into_iter().flatten().cloned());
        let mut state_of = |name: String| match name {
            name if name.contains("missing") => ImageState::Failed("not found".into()),
            name if *is_stuck.lock() && !pulled.contains(&name) => {
                ImageState::Pulling(Download { done: 1000, total: 4000 })
            }
            name => {
                pulled.insert(name);
                ImageState::Present
            }
        };
        let images = staging.pulls.into_iter().map(|pull| state_of(pull.image.name)).collect();
        Ok(Staged {
            images,
            running: record.running.get(&node).into_iter().flat_map(|it| it.keys().cloned()).collect(),
        })
    };
    async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            let reply = answer(host_api::receive(&mut socket).await);
            let _ = host_api::send(&mut socket, &reply).await;
        }
    }
}
