//! Pinned scopes. A pin is a reader that never goes away.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use clap::Parser;
use holdfast_common::process::one_line;
use holdfast_proto::fields::FieldSelector;
use holdfast_proto::labels::LabelSelector;
use holdfast_proto::scope::{Scope, is_segment};
use holdfast_proto::wire::Verb;

use crate::link::Link;
use crate::replica::{Caller, Catalog, Replica};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
pub struct Pin {
    resource: String,
    name: Option<String>,
    #[arg(long, short, default_value = "default")]
    namespace: String,
    #[arg(long, short = 'A', conflicts_with = "namespace")]
    all_namespaces: bool,
    #[arg(long, short = 'l', default_value = "")]
    selector: LabelSelector,
    #[arg(long, default_value = "")]
    field_selector: FieldSelector,
}

/// Pins with `;` between them. There may be none between two of those, or at an end.
#[derive(Debug, Clone)]
pub struct PinList(pub Vec<Pin>);

impl FromStr for PinList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.split(';').filter(|pin| !pin.trim().is_empty()).map(str::parse).collect::<Result<_, _>>().map(Self)
    }
}

impl FromStr for Pin {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let words = shlex::split(text.trim()).ok_or("a quote is not closed")?;
        let first_line = |error: clap::Error| {
            one_line(error.to_string().trim_start_matches("error: ").split("\n\n").next().unwrap_or_default())
        };
        let mut pin = Self::try_parse_from(words).map_err(first_line)?;
        if let (Some((resource, name)), None) = (pin.resource.clone().split_once('/'), &pin.name) {
            (pin.resource, pin.name) = (resource.into(), Some(name.into()));
        }
        if pin.resource.contains(',') {
            return Err("give one resource in each --pin".into());
        }
        if let Some(word) = [&pin.resource, &pin.namespace].into_iter().chain(&pin.name).find(|word| !is_segment(word))
        {
            return Err(format!("{word:?} is not a name"));
        }
        Ok(pin)
    }
}

impl Pin {
    fn scope(&self, catalog: &Catalog) -> Result<Scope, String> {
        let (resource, described) =
            catalog.discovery.resolve(&self.resource).ok_or("the cluster has no such resource yet")?;
        let namespace = (described.namespaced && !self.all_namespaces).then(|| self.namespace.clone());
        let scope = Scope { resource, namespace, labels: self.selector.clone(), fields: self.field_selector.clone() };
        let scope = self.name.iter().fold(scope, |scope, name| scope.named(name));
        if !described.watchable || crate::replica::is_never_replicated(&scope) {
            return Err("this resource is always forwarded".into());
        }
        Ok(scope)
    }

    async fn hold(&self, replica: &Replica) -> Result<(), String> {
        let catalog = replica.catalog();
        let scope = Arc::new(self.scope(&catalog)?);
        let is_get = scope.single().is_some() && (scope.namespace.is_some() || !self.all_namespaces);
        let verb = if is_get { Verb::Get } else { Verb::List };
        replica.hold(Caller::Edge, verb, scope).await.map_err(|why| why.message())
    }

    pub async fn follow(self, replica: Replica, link: Link) {
        let (mut last, mut pause) = (None, FIRST_RETRY);
        let mut changes = replica.changes();
        loop {
            link.established().await;
            let discovery =
                changes.wait_for(|catalog| catalog.discovery.digest != 0).await.map(|it| it.discovery.digest);
            let Ok(discovery) = discovery else { return };
            let held = self.hold(&replica).await;
            if last.as_ref() != Some(&held) && link.why_unusable().is_none() {
                match &held {
                    Ok(()) => tracing::info!(pin = self.resource, "a pin is followed"),
                    Err(reason) => {
                        tracing::warn!(pin = self.resource, reason, "a pin is not followed; it will be tried again")
                    }
                }
                (last, pause) = (Some(held), FIRST_RETRY);
            }
            let _ =
                tokio::time::timeout(pause, changes.wait_for(|catalog| catalog.discovery.digest != discovery)).await;
            pause = (pause * 2).min(LAST_RETRY);
        }
    }
}
