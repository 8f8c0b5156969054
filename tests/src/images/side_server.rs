//! What stands beside a registry: the server that gives out its tokens, and the blob store that it redirects to. That
//! redirects once more.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use base64::prelude::*;
use holdfast_common::tls;
use holdfast_replica::handle::unix_time;
use http::{Request, Response};
use http_body_util::Full;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use serde_json::json;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

pub const SERVICE: &str = "registry";
/// What a 429 asks for, in seconds.
pub const RETRY_AFTER: u64 = 3;

/// What a test sets, and what it finds.
#[derive(Default)]
pub struct State {
    /// The headers that get a token. Anyone gets one for a repository in `public/`.
    pub accepted: Vec<String>,
    /// Where it sends what it is asked as a registry itself, as a vanity host does.
    pub moved_to: String,
    /// So many of the next requests for a layer get a 429.
    pub refusals: usize,
    /// When the blob store was asked for a layer, and for how many bytes.
    pub downloads: Vec<(Instant, usize)>,
    /// Whether the blob store has been shown credentials.
    pub has_seen_credentials: bool,
}

pub struct SideServer {
    pub address: SocketAddr,
    pub state: Arc<Mutex<State>>,
    pub signer: Arc<Signer>,
    _task: AbortOnDropHandle<()>,
}

pub struct Signer {
    pub certificate: rcgen::Certificate,
    key: EcdsaKeyPair,
}

impl Signer {
    fn new() -> Self {
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let certificate = tls::params("tokens", &[]).unwrap().self_signed(&key).unwrap();
        let random = ring::rand::SystemRandom::new();
        let key = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &key.serialize_der(), &random).unwrap();
        Self { certificate, key }
    }

    pub fn token(&self, repository: &str, actions: &[&str]) -> String {
        let header = json!({ "typ": "JWT", "alg": "ES256", "x5c": [BASE64_STANDARD.encode(self.certificate.der())] });
        let access = json!([{ "type": "repository", "name": repository, "actions": actions }]);
        let claims = json!({ "iss": SERVICE, "aud": SERVICE, "exp": unix_time() + 300, "access": access });
        let signed = [header, claims].map(|it| BASE64_URL_SAFE_NO_PAD.encode(it.to_string())).join(".");
        let signature = self.key.sign(&ring::rand::SystemRandom::new(), signed.as_bytes()).unwrap();
        format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
    }
}

impl SideServer {
    /// `storage` is the registry's directory.
    pub async fn start(storage: PathBuf) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, state, signer) =
            (listener.local_addr().unwrap(), Arc::<Mutex<State>>::default(), Arc::new(Signer::new()));
        let shared = (state.clone(), signer.clone(), storage);
        let serve = async move {
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                let (state, signer, storage) = shared.clone();
                let handler = service_fn(move |request| {
                    let (code, body) = answer(&request, &mut state.lock(), &signer, &storage);
                    let response = Response::builder().status(code).header("retry-after", RETRY_AFTER);
                    let location = match request.uri().path().strip_prefix("/v2/") {
                        Some(rest) => format!("{}/{rest}", state.lock().moved_to),
                        None => format!("{}?signed", request.uri().path()),
                    };
                    let response = response.header("location", location);
                    std::future::ready(Ok::<_, Infallible>(response.body(Full::<bytes::Bytes>::from(body)).unwrap()))
                });
                connections
                    .spawn(hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(socket), handler));
            }
        };
        Self { address, state, signer, _task: AbortOnDropHandle::new(tokio::spawn(serve)) }
    }
}

fn answer<B>(request: &Request<B>, state: &mut State, signer: &Signer, storage: &std::path::Path) -> (u16, Vec<u8>) {
    let authorization = request.headers().get("authorization").map(|it| it.to_str().unwrap().to_owned());
    if request.uri().path() == "/token" {
        let mut parameters = form_urlencoded::parse(request.uri().query().unwrap().as_bytes());
        let scope = parameters.find(|(name, _)| name == "scope").unwrap().1;
        let repository = scope.split(':').nth(1).unwrap();
        let actions: &[_] = match authorization {
            Some(header) if !state.accepted.contains(&header) => return (401, Vec::new()),
            None if !repository.starts_with("public/") => &[],
            _ => &["pull"],
        };
        return (200, json!({ "token": signer.token(repository, actions) }).to_string().into());
    }
    state.has_seen_credentials |= authorization.is_some();
    if request.uri().query().is_none() {
        return (307, Vec::new());
    }
    let Ok(blob) = std::fs::read(storage.join(&request.uri().path()[1..])) else { return (404, Vec::new()) };
    if blob.starts_with(b"{") {
        return (200, blob);
    }
    state.downloads.push((Instant::now(), blob.len()));
    match state.refusals.checked_sub(1).map(|left| state.refusals = left) {
        Some(()) => (429, Vec::new()),
        None => (200, blob),
    }
}
