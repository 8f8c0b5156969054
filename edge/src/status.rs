//! `holdfast-edge status`: what a running edge reports, how to fetch it, and how it reads.

use std::fmt;
use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use bytesize::ByteSize;
use holdfast_common::process::one_line;
use holdfast_common::relay;
use holdfast_proto::api::table::age;
use http_body_util::{BodyExt, Limited};
use serde::{Deserialize, Serialize};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REPLY: usize = 64 << 20;

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub link: Link,
    pub store: Store,
    /// Whether readers get the local view of EndpointSlices.
    #[serde(default, rename = "localView")]
    pub local_view: bool,
    pub subscriptions: Vec<Subscription>,
    #[serde(default)]
    pub pins: Vec<Pin>,
    #[serde(default, rename = "localLeases")]
    pub local_leases: Vec<Lease>,
    #[serde(default)]
    pub events: Events,
    /// The newest first.
    pub rejections: Vec<Rejection>,
}

#[derive(Serialize, Deserialize)]
pub struct Link {
    pub up: bool,
    /// Unknown for a connection that is open and of no use.
    pub since: Option<String>,
    pub reason: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Store {
    pub bytes: u64,
    pub fault: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SubscriptionState {
    Live,
    Stored,
    /// The link is up, but none of its readers has a valid token.
    Waiting,
    /// It cannot be served yet.
    Syncing,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Subscription {
    pub scope: String,
    pub state: SubscriptionState,
    pub objects: u64,
    pub bytes: u64,
    /// Since it was last known to be current. Unknown if the clock has gone back.
    pub age_seconds: Option<u64>,
    /// Why the cloud does not keep it current.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Pin {
    /// As it was given.
    pub pin: String,
    /// Whether it can be served offline.
    pub held: bool,
    /// Why not, or what looks wrong with it all the same.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Lease {
    /// As `NAMESPACE/NAME`.
    pub name: String,
    pub exists: bool,
    pub holder: Option<String>,
    /// By its holder's word.
    pub renewed: Option<String>,
}

/// Those that were written while the cluster could not be reached.
#[derive(Default, Serialize, Deserialize)]
pub struct Events {
    pub waiting: u64,
    pub bytes: u64,
    /// Dropped to make room, since the edge has joined.
    pub overflowed: u64,
    /// Dropped since the cluster would not take them.
    pub refused: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Rejection {
    pub time: String,
    pub scope: String,
    pub code: u32,
    pub message: String,
}

pub fn timestamp(unix_time: u64) -> String {
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(unix_time.min(u32::MAX.into()));
    humantime::format_rfc3339_seconds(time).to_string()
}

impl Status {
    pub async fn fetch(address: SocketAddr) -> anyhow::Result<Self> {
        let fetch = async {
            let socket = tokio::net::TcpStream::connect(address).await?;
            let request = http::Request::get("/holdfast/status").header("host", address.to_string());
            let response = relay::send(request.body(String::new())?, socket).await?;
            let body =
                Limited::new(response.into_body(), MAX_REPLY).collect().await.map_err(anyhow::Error::from_boxed)?;
            serde_json::from_slice(&body.to_bytes()).ok().context("something else answers there")
        };
        tokio::time::timeout(TIMEOUT, fetch).await.ok().context("it does not answer")?
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = |bytes| ByteSize(bytes).display().si().to_string();
        let Link { up, since, reason } = &self.link;
        let since = since.as_ref().map(|since| format!(" since {}", one_line(since))).unwrap_or_default();
        writeln!(f, "Link:   {}{since}", if *up { "up" } else { "down" })?;
        if let Some(reason) = reason {
            writeln!(f, "        {}", one_line(reason.trim_start_matches("the link to the cloud is down: ")))?;
        }
        writeln!(f, "Store:  {}", size(self.store.bytes))?;
        if let Some(fault) = &self.store.fault {
            writeln!(f, "        it cannot be written ({}); check the disk", one_line(fault))?;
        }

        let Events { waiting, bytes, overflowed, refused } = self.events;
        if waiting + overflowed + refused > 0 {
            writeln!(
                f,
                "Events: {waiting} waiting ({}), {overflowed} dropped for room, {refused} refused",
                size(bytes)
            )?;
        }
        if self.local_view {
            writeln!(f, "View:   EndpointSlices follow this node's pods")?;
        }

        if self.subscriptions.is_empty() {
            writeln!(f, "\nNo subscriptions. Read through this edge while the link is up, or use --pin.")?;
        } else {
            writeln!(f, "\nSTATE    OBJECTS       SIZE      AGE  SCOPE")?;
        }
        for Subscription { scope, state, objects, bytes, age_seconds, reason } in &self.subscriptions {
            let (state, age) =
                (format!("{state:?}").to_lowercase(), age_seconds.map_or("-".into(), |it| age(it as i64)));
            writeln!(f, "{state:<7} {objects:>8} {:>10} {age:>8}  {}", size(*bytes), one_line(scope))?;
            if let Some(reason) = reason {
                writeln!(f, "        {}", one_line(reason))?;
            }
        }
        if !self.pins.is_empty() {
            writeln!(f, "\nPins:")?;
        }
        for Pin { pin, held, reason } in &self.pins {
            let reason = reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
            writeln!(f, "  {:<8} {}", if *held { "held" } else { "not held" }, one_line(&format!("{pin}{reason}")))?;
        }
        if !self.local_leases.is_empty() {
            writeln!(f, "\nLocal leases:")?;
        }
        for Lease { name, exists, holder, renewed } in &self.local_leases {
            let renewed = renewed.as_ref().map(|time| format!(", renewed at {time}")).unwrap_or_default();
            let state = match holder.as_deref() {
                _ if !exists => "not in use yet".into(),
                None | Some("") => "free".into(),
                Some(holder) => format!("held by {holder}{renewed}"),
            };
            writeln!(f, "  {}", one_line(&format!("{name}: {state}")))?;
        }
        if !self.rejections.is_empty() {
            writeln!(f, "\nRecent rejections:")?;
        }
        self.rejections.iter().try_for_each(|Rejection { time, scope, code, message }| {
            writeln!(f, "  {}", one_line(&format!("{time} {code} {scope}: {message}")))
        })
    }
}
