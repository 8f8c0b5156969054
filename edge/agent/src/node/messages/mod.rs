//! Messages: requests for an exported Service that are stored at once, and delivered when the link allows.
//!
//! `request` reads one, and `outbox` has it written to the `store`. `delivery` takes it from there to the hub.

pub mod control;
mod delivery;
mod metrics;
mod outbox;
mod request;
mod rights;
mod store;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::Context;
use futures::FutureExt;
use futures::future::{self, BoxFuture};
use holdfast_common::tasks::Tasks;
use holdfast_proto::sync::digest::hash;
use holdfast_proto::wire::{EdgeReport, Reply};
use holdfast_replica::auth::Caller;
use holdfast_replica::handle::unix_time;
use http::HeaderValue;
use prometheus_client::registry::Registry;
use ring::rand::SystemRandom;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::timeout;

use self::metrics::OutboxMetrics;
use self::outbox::Outbox;
use self::request::{Posted, VERBS};
use self::rights::Prefetcher;
use self::store::Stored;
use super::site::Site;
use crate::api::{ApiRequest, Feature, Handled, respond};
use crate::authz::{Asker, Attributes, Authorizer};
use crate::data_dir::DataDir;
use crate::serve::server::Server;
use crate::{controller, status};

/// How long a status waits for the outbox's file to be read.
const FIRST_READ: Duration = Duration::from_secs(3);

/// The feature that takes messages. A revocation leaves them, since they are the shop's own.
struct Messages {
    outbox: Arc<Outbox>,
    authorizer: Authorizer,
    site: watch::Receiver<Arc<Site>>,
    /// A key is a random number for this run of the agent, and a count. So none comes twice, even after a lost disk.
    run: u64,
    count: AtomicU64,
}

/// Starts the delivery of messages, which may take `limit` bytes on the disk.
pub(super) fn start(
    authorizer: &Authorizer,
    site: watch::Receiver<Arc<Site>>,
    (data, limit): (&DataDir, u64),
    tasks: &mut Tasks,
    metrics: &mut Registry,
) -> anyhow::Result<Arc<dyn Feature>> {
    let random = ring::rand::generate(&SystemRandom::new()).ok().context("the system gives no random numbers")?;
    let (outbox, link) = (Outbox::new(data, limit), &authorizer.upstream.link);
    tasks.spawn("messages", (outbox.clone(), link.clone()), |(outbox, link)| delivery::run(outbox, link).boxed());
    tasks
        .spawn("outbox command", (outbox.clone(), data.clone()), |(outbox, data)| control::serve(outbox, data).boxed());
    let (authorizer, asked_at) = (authorizer.clone(), BTreeMap::new());
    let prefetcher =
        Prefetcher { authorizer: authorizer.clone(), outbox: outbox.clone(), site: site.clone(), asked_at };
    controller::spawn(tasks, link, prefetcher);
    metrics.register_collector(Box::new(OutboxMetrics(outbox.clone())));
    Ok(Arc::new(Messages {
        outbox,
        authorizer,
        site,
        run: u64::from_be_bytes(random.expose()),
        count: AtomicU64::new(0),
    }))
}

impl Messages {
    async fn accept(&self, server: &Arc<Server>, posted: Posted<'_>, request: &ApiRequest<'_>) -> Handled {
        let (site, service) = (self.site.borrow().clone(), posted.service());
        let Some(ports) = site.ports_of(&service) else { return Ok(None) };
        let credential = request.wire.acts_as().clone();
        let asker = Asker { caller: server.identify_promptly(&credential).await?, credential };
        self.authorizer.authorize(&asker, &posted.right(), VERBS).await?;

        let mut message = posted.message(ports, request.wire.body.clone())?;
        let queue = hash(json!([asker.caller.stored_name(), service]).to_string().as_bytes());
        message.key = match posted.own_key()? {
            // With the queue in it, no caller can make another's message pass for a repeat.
            Some(own) => format!("{queue:016x}/{own}"),
            None => format!("{:016x}-{}", self.run, self.count.fetch_add(1, Ordering::Relaxed)),
        };
        let stored = Stored { queue, service, message, accepted_at: unix_time(), refusal: String::new() };
        self.outbox.add(stored).await.map_err(|why| Reply { retry_after: u32::from(why.code == 429), ..why.into() })?;

        let accepted =
            json!({ "kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Success", "code": 202 });
        let mut response = respond::reply(Reply::json(202, format!("{accepted}\n")));
        response.headers_mut().insert("preference-applied", HeaderValue::from_static("respond-async"));
        Ok(Some(response))
    }
}

impl Feature for Messages {
    fn handle<'a>(&'a self, server: &'a Arc<Server>, request: &'a ApiRequest<'a>) -> BoxFuture<'a, Handled> {
        match Posted::recognize(request.head) {
            Some(posted) => self.accept(server, posted, request).boxed(),
            None => future::ok(None).boxed(),
        }
    }

    fn add_rights(&self, caller: &Caller, rights: &mut Vec<Attributes>) {
        rights.extend(self.authorizer.rights_of(caller, "services"));
    }

    fn add_status<'a>(&'a self, status: &'a mut status::Status) -> BoxFuture<'a, ()> {
        async {
            let _ = timeout(FIRST_READ, self.outbox.summary.subscribe().wait_for(|it| it.is_known)).await;
            status.outbox = self.outbox.status();
        }
        .boxed()
    }

    fn can_report(&self) -> bool {
        self.outbox.summary.borrow().is_known
    }

    fn add_report(&self, report: &mut EdgeReport) {
        let Some(status) = self.outbox.status() else { return };
        let outbox = report.outbox.get_or_insert_default();
        (outbox.messages, outbox.set_aside) = (status.waiting, status.set_aside);
    }
}
