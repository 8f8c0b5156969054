//! The fields of CRI's messages that are used. Messages of one shape share a type.

use std::collections::BTreeMap;

use prost::Message;

const SANDBOX_READY: i32 = 0;
const CONTAINER_RUNNING: i32 = 1;

/// Any message whose first field names something.
#[derive(Message)]
pub struct Id {
    #[prost(string, tag = "1")]
    pub id: String,
}

/// The reply to `Version`.
#[derive(Message)]
pub struct Version {
    #[prost(string, tag = "3")]
    pub runtime_version: String,
}

/// The request of `Status`.
#[derive(Message)]
pub struct StatusRequest {
    #[prost(bool, tag = "1")]
    pub verbose: bool,
}

/// The verbose part of a status, whose values are JSON.
#[derive(Message)]
pub struct Info {
    #[prost(btree_map = "string, string", tag = "2")]
    pub info: BTreeMap<String, String>,
}

/// What identifies a sandbox's pod.
#[derive(Message)]
pub struct PodMetadata {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub uid: String,
    #[prost(string, tag = "3")]
    pub namespace: String,
}

/// A pod's sandbox, as containerd lists it.
#[derive(Message)]
pub struct Sandbox {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(message, required, tag = "2")]
    pub metadata: PodMetadata,
    #[prost(int32, tag = "3")]
    state: i32,
    /// Unix time in nanoseconds.
    #[prost(int64, tag = "4")]
    pub created_at: i64,
}

impl Sandbox {
    /// Whether the sandbox runs.
    pub fn is_ready(&self) -> bool {
        self.state == SANDBOX_READY
    }
}

/// The reply to `ListPodSandbox`.
#[derive(Message)]
pub struct Sandboxes {
    #[prost(message, repeated, tag = "1")]
    pub items: Vec<Sandbox>,
}

/// The request of `RunPodSandbox`.
#[derive(Message)]
pub struct RunSandbox {
    #[prost(message, required, tag = "1")]
    pub config: SandboxConfig,
}

/// The settings of a new sandbox.
#[derive(Message)]
pub struct SandboxConfig {
    #[prost(message, required, tag = "1")]
    pub metadata: PodMetadata,
    #[prost(message, required, tag = "8")]
    pub linux: LinuxSandboxConfig,
}

/// The settings of a new sandbox that are particular to Linux.
#[derive(Message)]
pub struct LinuxSandboxConfig {
    #[prost(string, tag = "1")]
    pub cgroup_parent: String,
}

/// What identifies a container within its pod.
#[derive(Message)]
pub struct ContainerMetadata {
    #[prost(string, tag = "1")]
    pub name: String,
}

/// A container, as containerd lists it.
#[derive(Message)]
pub struct Container {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub sandbox_id: String,
    #[prost(message, required, tag = "3")]
    pub metadata: ContainerMetadata,
    /// Its image's id, or one of its digests.
    #[prost(string, tag = "5")]
    pub image: String,
    #[prost(int32, tag = "6")]
    state: i32,
    /// Unix time in nanoseconds.
    #[prost(int64, tag = "7")]
    pub created_at: i64,
    #[prost(btree_map = "string, string", tag = "8")]
    labels: BTreeMap<String, String>,
    #[prost(btree_map = "string, string", tag = "9")]
    annotations: BTreeMap<String, String>,
}

impl Container {
    /// Whether the container runs.
    pub fn is_running(&self) -> bool {
        self.state == CONTAINER_RUNNING
    }

    /// Gives its pod's grace period in seconds, if the kubelet has noted one.
    pub fn grace_period(&self) -> Option<u32> {
        self.annotations.get("io.kubernetes.pod.terminationGracePeriod")?.parse().ok()
    }

    /// Gives its pod's UID, which is empty if the container has no label for that.
    pub fn pod_uid(&self) -> &str {
        self.labels.get("io.kubernetes.pod.uid").map_or("", String::as_str)
    }
}

/// The reply to `ListContainers`.
#[derive(Message)]
pub struct Containers {
    #[prost(message, repeated, tag = "1")]
    pub items: Vec<Container>,
}

/// The request of `StopContainer`.
#[derive(Message)]
pub struct StopContainer {
    #[prost(string, tag = "1")]
    pub id: String,
    /// In seconds.
    #[prost(int64, tag = "2")]
    pub timeout: i64,
}

/// The request of `ContainerStatus`.
#[derive(Message)]
pub struct ContainerStatusRequest {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(bool, tag = "2")]
    pub verbose: bool,
}

/// An image that containerd has.
#[derive(Clone, Message)]
pub struct Image {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, repeated, tag = "2")]
    pub tags: Vec<String>,
    #[prost(string, repeated, tag = "3")]
    pub digests: Vec<String>,
    #[prost(bool, tag = "8")]
    pub is_pinned: bool,
}

/// A list of images, or the status of one.
#[derive(Message)]
pub struct Images {
    #[prost(message, repeated, tag = "1")]
    pub items: Vec<Image>,
}

/// The request of `ImageStatus` and of `RemoveImage`.
#[derive(Message)]
pub struct ImageRequest {
    #[prost(message, required, tag = "1")]
    image: Id,
    #[prost(bool, tag = "2")]
    verbose: bool,
}

impl ImageRequest {
    /// Makes a request for the image with this name or id.
    pub fn of(name: &str) -> Self {
        Self { image: Id { id: name.into() }, verbose: false }
    }

    /// Asks for the image's configuration too.
    pub fn verbose(self) -> Self {
        Self { verbose: true, ..self }
    }
}

/// The request of `PullImage`.
#[derive(Message)]
#[prost(skip_debug)]
pub struct PullRequest {
    #[prost(message, required, tag = "1")]
    pub image: Id,
    #[prost(message, tag = "2")]
    pub auth: Option<Auth>,
}

/// The credentials for a pull.
#[derive(Message)]
#[prost(skip_debug)]
pub struct Auth {
    #[prost(string, tag = "1")]
    pub username: String,
    #[prost(string, tag = "2")]
    pub password: String,
    #[prost(string, tag = "3")]
    pub auth: String,
}

/// A blob that containerd has begun to download.
#[derive(Clone, PartialEq, Message)]
pub struct Ingest {
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(uint64, tag = "4")]
    pub offset: u64,
    #[prost(uint64, tag = "5")]
    pub total: u64,
}

/// The reply to `ListStatuses`, which is containerd's own and no part of CRI.
#[derive(Message)]
pub struct Ingests {
    #[prost(message, repeated, tag = "1")]
    pub items: Vec<Ingest>,
}

/// A file system that has images.
#[derive(Message)]
pub struct ImageFilesystem {
    #[prost(message, required, tag = "2")]
    pub mountpoint: Id,
}

/// The reply to `ImageFsInfo`.
#[derive(Message)]
pub struct ImageFilesystems {
    #[prost(message, repeated, tag = "1")]
    pub items: Vec<ImageFilesystem>,
}
