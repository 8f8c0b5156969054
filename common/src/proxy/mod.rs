//! TCP connections, through the proxy that the environment names for them.

mod no_proxy;

use std::net::IpAddr;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::{Context as _, bail};
use futures::future::BoxFuture;
use http::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tower::Service;

/// A proxy's address as the user gave it. It may hold a password.
pub struct Setting {
    /// Where the user gave it, for messages.
    pub source: String,
    pub url: String,
}

impl Setting {
    /// Reads the environment variable in upper case, or else in lower case. An empty one is not set.
    pub fn variable(name: &str) -> Option<Self> {
        [name.to_owned(), name.to_lowercase()].into_iter().find_map(|source| {
            let url = std::env::var(&source).ok()?.trim().to_owned();
            (!url.is_empty()).then_some(Self { source, url })
        })
    }

    /// Reads the variable for the scheme of `target`.
    pub fn for_scheme(target: &Uri) -> Option<Self> {
        Self::variable(if target.scheme_str() == Some("http") { "HTTP_PROXY" } else { "HTTPS_PROXY" })
    }
}

fn host(target: &Uri) -> &str {
    target.host().unwrap_or_default().trim_matches(['[', ']'])
}

fn port(target: &Uri) -> u16 {
    target.port_u16().unwrap_or(if target.scheme_str() == Some("http") { 80 } else { 443 })
}

/// Whether the host of `target` is `localhost` or a loopback address.
pub fn is_loopback(target: &Uri) -> bool {
    host(target).eq_ignore_ascii_case("localhost") || host(target).parse().is_ok_and(|it: IpAddr| it.is_loopback())
}

/// Whether `NO_PROXY` names `target`.
pub fn is_exempt(target: &Uri) -> bool {
    Setting::variable("NO_PROXY").is_some_and(|list| no_proxy::exempts(&list.url, host(target), port(target)))
}

#[derive(Clone)]
enum Route {
    Direct,
    Http(Intercept),
    Socks(Intercept),
}

/// A maker of TCP connections, direct or through a proxy.
#[derive(Clone)]
pub struct Connector {
    tcp: HttpConnector,
    route: Route,
}

impl Connector {
    /// Makes a connector that goes through `proxy`, if there is one. `timeout` is for the TCP handshake.
    pub fn new(proxy: Option<&Setting>, timeout: Duration) -> anyhow::Result<Self> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(timeout));
        Ok(Self { tcp, route: proxy.map_or(Ok(Route::Direct), route)? })
    }

    /// Opens a connection to `target`.
    pub async fn connect(self, target: Uri) -> anyhow::Result<TokioIo<TcpStream>> {
        let Self { mut tcp, route } = self;
        Ok(match route {
            Route::Direct => tcp.call(target).await?,
            Route::Http(proxy) => {
                let mut tunnel = Tunnel::new(proxy.uri().clone(), tcp);
                if let Some(credentials) = proxy.basic_auth() {
                    tunnel = tunnel.with_auth(credentials.clone());
                }
                tunnel.call(target).await?
            }
            Route::Socks(proxy) => {
                let mut socks = SocksV5::new(proxy.uri().clone(), tcp);
                if let Some((user, password)) = proxy.raw_auth() {
                    socks = socks.with_auth(user.into(), password.into());
                }
                socks.call(target).await?
            }
        })
    }
}

fn route(Setting { source, url }: &Setting) -> anyhow::Result<Route> {
    let proxy = Matcher::builder().all(url.as_str()).build().intercept(&Uri::from_static("https://any"));
    let proxy = proxy.with_context(|| format!("{source} is not a proxy's address, such as http://HOST:PORT"))?;
    match proxy.uri().scheme_str() {
        Some("http") => Ok(Route::Http(proxy)),
        Some("socks5" | "socks5h") => Ok(Route::Socks(proxy)),
        _ => bail!("the proxy in {source} must be an http:// or a socks5:// one"),
    }
}

impl Service<Uri> for Connector {
    type Response = TokioIo<TcpStream>;
    type Error = anyhow::Error;
    type Future = BoxFuture<'static, anyhow::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<anyhow::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, target: Uri) -> Self::Future {
        Box::pin(self.clone().connect(target))
    }
}
