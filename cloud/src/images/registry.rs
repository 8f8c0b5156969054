//! Requests to a registry, with the credentials of a pod.
//!
//! Nothing that a registry answers is passed on but content whose digest has been checked, and the status.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use holdfast_common::tls;
use holdfast_proto::images::documents::{ACCEPT, MAX_DOCUMENT};
use holdfast_proto::images::{Digest, ImageName};
use holdfast_proto::wire::PullFailure;
use holdfast_proto::wire::pulls::Cause;
use http::{HeaderValue, Method, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use parking_lot::Mutex;
use reqwest::{RequestBuilder, Response, Url};
use serde::Deserialize;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(8);
const READ_TIMEOUT: Duration = Duration::from_secs(60);
/// For a document or a token.
const TIMEOUT: Duration = Duration::from_secs(60);
/// After a 429 without `Retry-After`.
const USUAL_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
const MAX_PAUSES: usize = 1024;

/// A registry, and a hash of the credentials. Registries count requests for each account.
pub type Account = (String, Digest);

/// The hub's client for all registries.
pub struct Registries {
    http: reqwest::Client,
    /// Until when each account has been asked to stay away.
    pauses: Mutex<HashMap<Account, Instant>>,
}

impl Registries {
    /// Makes a client that trusts the public CAs, and those of the system or of `SSL_CERT_FILE`.
    pub fn new() -> anyhow::Result<Arc<Self>> {
        let mut roots = rustls::RootCertStore { roots: webpki_roots::TLS_SERVER_ROOTS.into() };
        let own = rustls_native_certs::load_native_certs();
        roots.add_parsable_certificates(own.certs);
        for error in own.errors {
            tracing::warn!(%error, "cannot read a CA for registries");
        }
        let tls = rustls::ClientConfig::builder_with_provider(tls::provider()).with_safe_default_protocol_versions()?;
        let http = reqwest::Client::builder()
            .tls_backend_preconfigured(tls.with_root_certificates(roots).with_no_client_auth())
            .user_agent(concat!("holdfast-cloud/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(READ_TIMEOUT)
            .referer(false);
        Ok(Arc::new(Self { http: http.build()?, pauses: Mutex::default() }))
    }
}

/// One repository, as one pod may read it.
#[derive(Clone)]
pub struct Repository {
    registries: Arc<Registries>,
    pub name: ImageName,
    /// The edge that it is read for.
    pub edge: String,
    /// For basic authentication.
    credentials: Option<HeaderValue>,
    /// What the last challenge has led to.
    session: Option<Session>,
}

#[derive(Clone)]
struct Session {
    scheme: &'static str,
    authorization: Option<HeaderValue>,
}

#[derive(Deserialize)]
struct Token {
    token: Option<String>,
    access_token: Option<String>,
}

fn sensitive(text: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::try_from(text).ok().filter(|it| !it.is_empty())?;
    value.set_sensitive(true);
    Some(value)
}

fn retry_after(response: &Response) -> Option<Duration> {
    let text = response.headers().get(header::RETRY_AFTER)?.to_str().ok()?;
    let until_date = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    text.parse().ok().map(Duration::from_secs).or_else(until_date)
}

/// The error's own text has the URL, which a redirect may have signed.
fn cause_of(error: reqwest::Error) -> String {
    anyhow::Error::from(error.without_url()).root_cause().to_string()
}

impl Repository {
    /// Opens the repository of `name`, without a request.
    pub fn new(registries: Arc<Registries>, name: ImageName, edge: &str, authorization: &str) -> Self {
        Self { registries, name, edge: edge.into(), credentials: sensitive(authorization), session: None }
    }

    /// Gives whom the registry takes the requests to be from.
    pub fn account(&self) -> Account {
        (self.name.registry.clone(), Digest::of(self.credentials.as_ref().map_or(&[], HeaderValue::as_bytes)))
    }

    /// Asks what the name means now, which also proves the credentials. A `HEAD` does not count against Docker Hub's limit.
    pub async fn digest(&mut self) -> Result<Option<Digest>, PullFailure> {
        let response = self.request(Method::HEAD, &format!("manifests/{}", self.name.version)).await?;
        Ok(response.headers().get("docker-content-digest").and_then(|it| it.to_str().ok()?.parse().ok()))
    }

    /// Reads a manifest or a configuration. `path` is below the repository's URL.
    pub async fn document(&mut self, path: &str) -> Result<Bytes, PullFailure> {
        let response = self.request(Method::GET, path).await?;
        self.read(response).await
    }

    /// Begins the download of a blob.
    pub async fn blob(&mut self, digest: Digest) -> Result<Response, PullFailure> {
        self.request(Method::GET, &format!("blobs/{digest}")).await
    }

    async fn read(&self, response: Response) -> Result<Bytes, PullFailure> {
        let body = Limited::new(reqwest::Body::from(response), MAX_DOCUMENT).collect();
        let read = tokio::time::timeout(TIMEOUT, body).await.ok().and_then(Result::ok);
        let why = || format!("a reply of {} has broken off, or is over {MAX_DOCUMENT} bytes", self.name.registry);
        read.map(|it| it.to_bytes()).ok_or_else(|| PullFailure::unavailable(why()))
    }

    async fn request(&mut self, method: Method, path: &str) -> Result<Response, PullFailure> {
        self.check_pause()?;
        let mut response = match self.session.clone() {
            Some(session) => self.send_in(&session, &method, path).await?,
            None => self.begin_session(&method, path).await?,
        };
        // A blob store that a redirect has led to gets no credentials.
        if response.status() == StatusCode::UNAUTHORIZED && response.url().authority() == self.authority() {
            let scheme = self.session.as_ref().map_or("https", |it| it.scheme);
            let session = Session { scheme, authorization: self.answer_challenge(&response).await? };
            response = self.send_in(&session, &method, path).await?;
            self.session = Some(session);
        }
        self.judge(response)
    }

    fn authority(&self) -> String {
        let url = Url::parse(&format!("https://{}", self.name.location()));
        url.map(|it| it.authority().to_owned()).unwrap_or_default()
    }

    async fn begin_session(&mut self, method: &Method, path: &str) -> Result<Response, PullFailure> {
        let mut session = Session { scheme: "https", authorization: None };
        let mut response = self.send_in(&session, method, path).await;
        if self.name.is_on_loopback()
            && let Err(over_tls) = response
        {
            session.scheme = "http";
            // That is what a server which speaks TLS answers.
            let plain = self.send_in(&session, method, path).await.ok();
            response = plain.filter(|it| it.status() != StatusCode::BAD_REQUEST).ok_or(over_tls);
        }
        self.session = Some(session);
        response
    }

    async fn send_in(&self, session: &Session, method: &Method, path: &str) -> Result<Response, PullFailure> {
        let url = format!("{}://{}/{path}", session.scheme, self.name.location());
        let request = self.registries.http.request(method.clone(), url).header(header::ACCEPT, ACCEPT);
        self.send(request, session.authorization.as_ref()).await
    }

    async fn send(
        &self,
        request: RequestBuilder,
        authorization: Option<&HeaderValue>,
    ) -> Result<Response, PullFailure> {
        let request = authorization.into_iter().fold(request, |it, value| it.header(header::AUTHORIZATION, value));
        request.send().await.map_err(|error| {
            let cause = if error.is_connect() { Cause::Unreachable } else { Cause::Unavailable };
            PullFailure::new(cause, format!("the hub cannot reach {}: {}", self.name.registry, cause_of(error)))
        })
    }

    /// Gives the `Authorization` header that a 401 asks for.
    async fn answer_challenge(&self, refusal: &Response) -> Result<Option<HeaderValue>, PullFailure> {
        let Some(url) = self.token_url(refusal) else { return Ok(self.credentials.clone()) };
        if url.scheme() != "https" && !self.name.is_on_loopback() {
            return Err(PullFailure::new(
                Cause::Unsupported,
                format!("the token server of {} has no TLS", self.name.registry),
            ));
        }
        let response = self.judge(self.send(self.registries.http.get(url), self.credentials.as_ref()).await?)?;
        let token = serde_json::from_slice::<Token>(&self.read(response).await?).ok();
        let token = token.and_then(|it| sensitive(&format!("Bearer {}", it.token.or(it.access_token)?)));
        token.map(Some).ok_or_else(|| PullFailure::unavailable(format!("{} has given no token", self.name.registry)))
    }

    /// `None` unless the registry asks for a bearer token.
    fn token_url(&self, refusal: &Response) -> Option<Url> {
        let headers = refusal.headers().get_all(header::WWW_AUTHENTICATE).iter().filter_map(|it| it.to_str().ok());
        let mut challenges = headers.flat_map(http_auth::ChallengeParser::new).flatten();
        let bearer = challenges.find(|it| it.scheme.eq_ignore_ascii_case("bearer"))?;
        let parameter = |wanted| {
            bearer.params.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|(_, it)| it.to_unescaped())
        };
        let mut url = Url::parse(&parameter("realm")?).ok()?;
        let scope = format!("repository:{}:pull", self.name.path);
        url.query_pairs_mut().extend_pairs(parameter("service").map(|it| ("service", it))).append_pair("scope", &scope);
        Some(url)
    }

    fn judge(&self, response: Response) -> Result<Response, PullFailure> {
        let status = response.status();
        let cause = match status.as_u16() {
            200 => return Ok(response),
            401 | 403 => Cause::Denied,
            404 => Cause::NotFound,
            429 => return Err(self.begin_pause(retry_after(&response).unwrap_or(USUAL_PAUSE))),
            _ => Cause::Unavailable,
        };
        Err(PullFailure::new(cause, format!("{} answers {status} for {}", self.name.registry, self.name.path)))
    }

    fn begin_pause(&self, pause: Duration) -> PullFailure {
        let pause = pause.clamp(Duration::from_secs(1), LONGEST_PAUSE);
        let mut pauses = self.registries.pauses.lock();
        pauses.retain(|_, until| *until > Instant::now());
        if pauses.len() < MAX_PAUSES {
            pauses.insert(self.account(), Instant::now() + pause);
        }
        self.throttled(pause)
    }

    fn check_pause(&self) -> Result<(), PullFailure> {
        let until = self.registries.pauses.lock().get(&self.account()).copied();
        until.and_then(|it| it.checked_duration_since(Instant::now())).map_or(Ok(()), |left| Err(self.throttled(left)))
    }

    fn throttled(&self, pause: Duration) -> PullFailure {
        let retry_after = pause.as_secs_f32().ceil() as u32;
        let message = format!("{} has too many requests, and asks to wait for {retry_after} s", self.name.registry);
        PullFailure { retry_after, ..PullFailure::new(Cause::Throttled, message) }
    }
}
