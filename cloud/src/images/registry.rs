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
use reqwest::{Response, Url, redirect};
use serde::Deserialize;

use super::quota::Quota;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(8);
const READ_TIMEOUT: Duration = Duration::from_secs(60);
/// For a document or a token.
const TIMEOUT: Duration = Duration::from_secs(60);
/// After a 429 without `Retry-After`.
const USUAL_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
const MAX_REDIRECTS: usize = 10;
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
            .redirect(redirect::Policy::none());
        Ok(Arc::new(Self { http: http.build()?, pauses: Mutex::default() }))
    }
}

/// One repository, as one pod may read it.
#[derive(Clone)]
pub struct Repository {
    registries: Arc<Registries>,
    pub name: ImageName,
    /// Of the edge that it is read for.
    pub quota: Arc<Quota>,
    /// For basic authentication.
    credentials: Option<HeaderValue>,
    /// `None` until a request has got through.
    scheme: Option<&'static str>,
    /// What the last challenge has led to.
    grant: Option<Grant>,
}

/// An `Authorization` header, and the one server that may see it.
#[derive(Clone)]
struct Grant {
    server: Url,
    header: HeaderValue,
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
    pub fn new(registries: Arc<Registries>, name: ImageName, quota: Arc<Quota>, authorization: &str) -> Self {
        Self { registries, name, quota, credentials: sensitive(authorization), scheme: None, grant: None }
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
        let mut response = match self.scheme {
            Some(scheme) => self.send(&method, self.url(scheme, path)?, self.grant.as_ref()).await?,
            None => self.find_scheme(&method, path).await?,
        };
        let url = self.url(self.scheme.unwrap_or("https"), path)?;
        let is_own = |response: &Response| response.url().origin() == url.origin();
        if response.status() == StatusCode::UNAUTHORIZED {
            self.grant = self.answer_challenge(&response, is_own(&response)).await?;
            response = self.send(&method, url.clone(), self.grant.as_ref()).await?;
        }
        // containerd would show that server the credentials, and the hub does not.
        let is_elsewhere = !is_own(&response);
        self.judge(response).map_err(|why| match why.cause() {
            Cause::Denied if is_elsewhere => PullFailure::new(Cause::Unsupported, format!("{why}, after a redirect")),
            _ => why,
        })
    }

    fn url(&self, scheme: &str, path: &str) -> Result<Url, PullFailure> {
        Url::parse(&format!("{scheme}://{}/{path}", self.name.location()))
            .map_err(|why| PullFailure::new(Cause::Unsupported, why))
    }

    async fn find_scheme(&mut self, method: &Method, path: &str) -> Result<Response, PullFailure> {
        let (scheme, response) = match self.send(method, self.url("https", path)?, None).await {
            Err(over_tls) if self.name.is_on_loopback() => {
                let plain = self.send(method, self.url("http", path)?, None).await.ok();
                // That is what a server which speaks TLS answers.
                ("http", plain.filter(|it| it.status() != StatusCode::BAD_REQUEST).ok_or(over_tls)?)
            }
            response => ("https", response?),
        };
        self.scheme = Some(scheme);
        Ok(response)
    }

    /// Sends a request, and follows its redirects. reqwest would show the header to a blob store that redirects once more.
    async fn send(&self, method: &Method, mut url: Url, grant: Option<&Grant>) -> Result<Response, PullFailure> {
        for _ in 0..MAX_REDIRECTS {
            let mut request = self.registries.http.request(method.clone(), url.clone()).header(header::ACCEPT, ACCEPT);
            if let Some(grant) = grant.filter(|it| it.server.origin() == url.origin()) {
                request = request.header(header::AUTHORIZATION, &grant.header);
            }
            let response = request.send().await.map_err(|error| {
                let cause = if error.is_connect() { Cause::Unreachable } else { Cause::Unavailable };
                PullFailure::new(cause, format!("the hub cannot reach {}: {}", self.name.registry, cause_of(error)))
            })?;
            let location = response.headers().get(header::LOCATION).filter(|_| response.status().is_redirection());
            match location.and_then(|it| url.join(it.to_str().ok()?).ok()) {
                Some(next) => url = next,
                None => return Ok(response),
            }
        }
        Err(PullFailure::unavailable(format!("{} redirects without end", self.name.registry)))
    }

    /// Gives what a 401 asks for. A server that a redirect has led to is asked as a stranger.
    async fn answer_challenge(&self, refusal: &Response, is_own: bool) -> Result<Option<Grant>, PullFailure> {
        let credentials_for =
            |server: &Url| Some(Grant { server: server.clone(), header: self.credentials.clone().filter(|_| is_own)? });
        let Some(url) = self.token_url(refusal, is_own) else { return Ok(credentials_for(refusal.url())) };
        if url.scheme() != "https" && !self.name.is_on_loopback() {
            return Err(PullFailure::new(
                Cause::Unsupported,
                format!("the token server of {} has no TLS", self.name.registry),
            ));
        }
        let response = match self.judge(self.send(&Method::GET, url.clone(), credentials_for(&url).as_ref()).await?) {
            Err(why) if why.cause() == Cause::Denied && !is_own => return Ok(None),
            response => response?,
        };
        let token = serde_json::from_slice::<Token>(&self.read(response).await?).ok();
        let header = token.and_then(|it| sensitive(&format!("Bearer {}", it.token.or(it.access_token)?)));
        let header =
            header.ok_or_else(|| PullFailure::unavailable(format!("{} has given no token", self.name.registry)))?;
        Ok(Some(Grant { server: refusal.url().clone(), header }))
    }

    /// `None` unless the server asks for a bearer token.
    fn token_url(&self, refusal: &Response, is_own: bool) -> Option<Url> {
        let headers = refusal.headers().get_all(header::WWW_AUTHENTICATE).iter().filter_map(|it| it.to_str().ok());
        let mut challenges = headers.flat_map(http_auth::ChallengeParser::new).flatten();
        let bearer = challenges.find(|it| it.scheme.eq_ignore_ascii_case("bearer"))?;
        let parameter = |wanted| {
            bearer.params.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|(_, it)| it.to_unescaped())
        };
        let mut url = Url::parse(&parameter("realm")?).ok()?;
        // After a redirect the repository may have another name.
        let scope =
            parameter("scope").filter(|_| !is_own).unwrap_or_else(|| format!("repository:{}:pull", self.name.path));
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
