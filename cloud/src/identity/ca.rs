//! The hub's CA, which lives in a Secret.

use std::time::Duration;

use anyhow::{Context, bail};
use holdfast_common::tls::Authority;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ListParams, ObjectMeta, PostParams};
use kube::{Api, Client};

use super::edge_node::EdgeNode;

const SECRET: &str = "holdfast-ca";

/// Reads the CA, or makes it if no edge can have pinned another.
pub async fn ensure(client: &Client, namespace: &str) -> anyhow::Result<Authority> {
    let secrets = Api::<Secret>::namespaced(client.clone(), namespace);
    let read = || async {
        secrets.get_opt(SECRET).await.with_context(|| format!("cannot read the Secret {namespace}/{SECRET}"))
    };
    let mut secret = read().await?;
    if secret.is_none() {
        let edges = Api::<EdgeNode>::all(client.clone()).list(&ListParams::default().limit(1)).await;
        if edges.context("cannot list EdgeNodes; is the chart installed?")?.items.is_empty() {
            let ca = Authority::generate("holdfast")?;
            let data = [("tls.crt".into(), ca.certificate_pem), ("tls.key".into(), ca.issuer.key().serialize_pem())];
            let new = Secret {
                metadata: ObjectMeta { name: Some(SECRET.into()), ..ObjectMeta::default() },
                type_: Some("kubernetes.io/tls".into()),
                string_data: Some(data.into()),
                ..Secret::default()
            };
            match secrets.create(&PostParams::default(), &new).await {
                // Another replica was first.
                Err(kube::Error::Api(status)) if status.code == 409 => {}
                other => _ = other.with_context(|| format!("cannot create the Secret {namespace}/{SECRET}"))?,
            }
        }
        secret = read().await?;
    }
    let Some(secret) = secret else {
        bail!(
            "the Secret {namespace}/{SECRET} is missing, but EdgeNodes exist that trust it: check --namespace, \
             restore the Secret, or delete all EdgeNodes and join the edges again"
        );
    };
    let data = secret.data.unwrap_or_default();
    let pem = |key: &str| String::from_utf8_lossy(data.get(key).map_or(&[][..], |value| &value.0));
    Authority::from_pem(&pem("tls.crt"), &pem("tls.key"))
        .with_context(|| format!("the Secret {namespace}/{SECRET} holds no usable CA"))
}

/// Tries `ensure` again for as long as the apiserver is away.
pub async fn wait(client: &Client, namespace: &str) -> anyhow::Result<Authority> {
    // An apiserver that is starting, or a chart that is half installed, refuses for a moment.
    let mut refusals_left = 5;
    let mut logged = false;
    loop {
        let attempt = tokio::time::timeout(crate::apiserver::TIMEOUT, ensure(client, namespace)).await;
        let error = match attempt {
            Ok(Ok(ca)) => return Ok(ca),
            Ok(Err(error)) => match error.downcast_ref() {
                Some(kube::Error::Api(status)) if matches!(status.code, 401..=404) => {
                    refusals_left -= 1;
                    anyhow::ensure!(refusals_left > 0, "{error}: {}", status.message);
                    error
                }
                Some(_) => error,
                None => return Err(error),
            },
            Err(elapsed) => elapsed.into(),
        };
        if refusals_left == 5 && !std::mem::replace(&mut logged, true) {
            tracing::warn!(reason = error.root_cause().to_string(), "waiting for the apiserver");
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
