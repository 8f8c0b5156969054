//! Asks the cluster's admission about an exec, an attach or a port-forward, without starting it there.
//!
//! The apiserver gets the caller's request without its upgrade. It authorises and admits that like any other, and only
//! then finds that it has no stream to carry.

use std::time::Duration;

use holdfast_proto::wire::{Credential, Failure, Reply, Request};

use crate::authz::review;
use crate::serve::upstream::Upstream;

/// The apiserver's words for a request that has passed.
const LACKS_UPGRADE: &str = "Upgrade request required";
const MAX_REPLY: usize = 64 << 10;
/// A webhook may take 30 s.
const TIMEOUT: Duration = Duration::from_secs(35);
/// An apiserver without its etcd may never answer. After this long its readiness tells that from a slow webhook.
const PATIENCE: Duration = Duration::from_secs(3);

/// What the cluster's admission has said of a session.
#[derive(Debug, PartialEq)]
pub enum Admission {
    Admitted,
    /// With the apiserver's reply.
    Refused(Reply),
}

/// Asks whether a session would be admitted. `target` is the request's path and query. An error is no verdict.
pub async fn ask(upstream: &Upstream, credential: &Credential, target: &str) -> Result<Admission, Failure> {
    let give_up = async {
        tokio::time::sleep(PATIENCE).await;
        review::check_ready(upstream).await?;
        tokio::time::sleep(TIMEOUT - PATIENCE).await;
        Err(Failure::unavailable("the cloud's admission does not answer"))
    };
    tokio::select! {
        verdict = send(upstream, credential, target) => verdict,
        failure = give_up => failure,
    }
}

/// Asks, and asks a ready apiserver again after a refusal that is no denial. It is for a session that a refusal will
/// withdraw. An apiserver that is starting, or has lost its etcd, refuses them all.
pub async fn make_sure<F: Future<Output = Result<Admission, Failure>>>(
    ask: impl Fn() -> F,
    check_ready: impl Future<Output = Result<(), Failure>>,
) -> Result<Admission, Failure> {
    match ask().await? {
        Admission::Refused(reply) if !is_denial(&reply) => {
            check_ready.await?;
            ask().await
        }
        verdict => Ok(verdict),
    }
}

async fn send(upstream: &Upstream, credential: &Credential, target: &str) -> Result<Admission, Failure> {
    let request = Request {
        credential: Some(credential.clone()),
        method: "POST".into(),
        target: target.into(),
        user_agent: "holdfast-edge".into(),
        ..Request::default()
    };
    match upstream.forward(request).await {
        Ok(mut forwarded) => judge(forwarded.collect(&upstream.link, MAX_REPLY).await?),
        Err(why) if why.is_answer() && why.code() != 401 => Ok(Admission::Refused(why.into_reply())),
        Err(why) => Err(why),
    }
}

/// Whether a webhook or a policy has said no. A webhook may give that any code.
fn is_denial(reply: &Reply) -> bool {
    let message = reply.message();
    (message.starts_with("admission webhook ") && message.contains(" denied the request"))
        || (message.contains("ValidatingAdmissionPolicy ") && message.contains(" denied request"))
}

/// A 500 is a refusal: it is how a webhook fails that must not be passed by.
fn judge(reply: Reply) -> Result<Admission, Failure> {
    match reply.code {
        400 if reply.message() == LACKS_UPGRADE => Ok(Admission::Admitted),
        _ if is_denial(&reply) => Ok(Admission::Refused(reply)),
        429 => Err(Failure::Limit(reply)),
        502.. => Err(Failure::apiserver_failed(reply)),
        _ => Ok(Admission::Refused(reply)),
    }
}

#[cfg(test)]
mod tests {
    use holdfast_proto::api::status::Status;

    use super::*;

    #[test]
    fn a_webhook_that_denies_or_fails_admits_nothing() {
        for (code, message) in [
            (400, format!(r#"admission webhook "a" denied the request: {LACKS_UPGRADE}"#)),
            (500, r#"Internal error occurred: failed calling webhook "a""#.into()),
            (429, r#"admission webhook "a" denied the request: no"#.into()),
            (503, r#"admission webhook "a" denied the request without explanation"#.into()),
        ] {
            let reply = Reply::from(Status::new(code, "", message));
            assert_eq!(judge(reply.clone()), Ok(Admission::Refused(reply)));
        }
    }

    #[tokio::test]
    async fn an_error_of_an_apiserver_that_is_not_ready_is_no_verdict() {
        let outage = Failure::unavailable("not ready");
        for (message, readiness, is_refused) in [
            ("etcdserver: request timed out", Err(outage.clone()), false),
            (r#"admission webhook "a" denied the request: no"#, Err(outage.clone()), true),
            (r#"Internal error occurred: failed calling webhook "a""#, Ok(()), true),
        ] {
            let reply = Reply::from(Status::new(500, "", message));
            let verdict = make_sure(|| async { judge(reply.clone()) }, async { readiness }).await;
            assert_eq!(verdict, if is_refused { Ok(Admission::Refused(reply)) } else { Err(outage.clone()) });
        }
    }
}
