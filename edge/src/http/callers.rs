//! Whom a request acts as.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use holdfast_proto::api::status::Status;
use holdfast_proto::sync::digest::sha256;
use holdfast_proto::wire::{Credential, Failure, Reply, Request, Who};
use http::header::AUTHORIZATION;
use http::request::Parts;
use parking_lot::Mutex;
use serde::Deserialize;

use super::{Metaserver, websocket};
use crate::auth::{Account, Caller, Door, Token, TokenHash};
use crate::replica::input::Command;

/// While the link is up, a token is verified again after this long.
const TRUSTED_FOR: Duration = Duration::from_secs(600);
const MAX_TOKEN: usize = 16 << 10;

#[derive(Default)]
pub struct Verified(Mutex<HashMap<TokenHash, Instant>>);

#[derive(Deserialize)]
struct UserInfo {
    username: String,
    #[serde(default)]
    uid: String,
    #[serde(default)]
    groups: Vec<String>,
    #[serde(default)]
    extra: HashMap<String, Vec<String>>,
}

/// Credentials are never ignored: a request with some that the edge cannot use is refused.
pub fn credential(head: &Parts, door: Door) -> Result<Credential, Status> {
    let Some(value) = head.headers.get(AUTHORIZATION) else {
        if let Some(token) = websocket::token(head) {
            return token.and_then(|token| bearer(&token));
        }
        return door.credential();
    };
    match value.to_str().ok().and_then(|value| value.trim().split_once(' ')) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => bearer(token),
        _ => Err(Status::unauthorized()),
    }
}

fn bearer(token: &str) -> Result<Credential, Status> {
    if token.len() <= MAX_TOKEN { Ok(Credential::bearer(token)) } else { Err(Status::unauthorized()) }
}

impl Metaserver {
    pub(super) async fn identify(&self, credential: &Credential) -> Result<Caller, Reply> {
        let token = match &credential.who {
            None => return Ok(Caller::Edge),
            Some(Who::Kubelet(_)) => return Ok(Caller::Kubelet),
            Some(Who::Token(token)) => token,
        };
        let hash = sha256(token.as_bytes());
        let known = self.replica.catalog().tokens.get(&hash).map(|known| Caller::Account(known.account.clone()));
        let is_trusted = self.verified.0.lock().get(&hash).is_some_and(|at| at.elapsed() < TRUSTED_FOR);
        if let Some(caller) = known.clone().filter(|_| is_trusted) {
            return Ok(caller);
        }
        match self.verify(token).await {
            Ok(account) => Ok(Caller::Account(account)),
            Err(why) if why.code() == 401 => {
                self.replica.carry_out(Command::RetireToken(hash)).await;
                Err(why.into_reply())
            }
            Err(why) => known.ok_or_else(|| why.explain("this edge has not seen the token verified")),
        }
    }

    /// Asks the apiserver whose token it is, and remembers the answer.
    async fn verify(&self, token: &str) -> Result<String, Failure> {
        let request = Request {
            credential: Some(Credential::bearer(token)),
            method: "POST".into(),
            target: "/apis/authentication.k8s.io/v1/selfsubjectreviews".into(),
            content_type: "application/json".into(),
            body: "{}".into(),
            ..Request::default()
        };
        let reply = self.fetch(request, 1 << 20).await?;
        let user = holdfast_proto::api::json::find(&reply.body, "status.userInfo")
            .and_then(|json| serde_json::from_slice(json).ok());
        let Some(UserInfo { username, uid, groups, mut extra }) = user else {
            return Err(Failure::apiserver_failed(reply));
        };
        let account = Account { username, uid, groups }.key();
        let pod =
            extra.remove("authentication.kubernetes.io/pod-uid").and_then(|mut uids| uids.pop()).unwrap_or_default();
        // A token that is on disk already need not wait for it.
        if self.replica.catalog().tokens.get(&sha256(token.as_bytes())).is_none_or(|known| known.account != account) {
            self.replica
                .carry_out(Command::Token(Token { token: token.into(), account: account.clone(), pod, serial: 0 }))
                .await;
        }

        let catalog = self.replica.catalog();
        let mut verified = self.verified.0.lock();
        verified.retain(|hash, _| catalog.tokens.contains_key(hash));
        verified.insert(sha256(token.as_bytes()), Instant::now());
        Ok(account)
    }
}
