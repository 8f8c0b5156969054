//! Connects the tunnel to a port of one of this node's pods, and to nothing else on the device.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use holdfast_proto::api::status::Status;
use holdfast_proto::wire::{Failure, PodPort};
use tokio::net::TcpStream;
use tokio::sync::watch;

use crate::node::kinds::pod::Pod;
use crate::node::pod_addresses::{PodAddresses, is_own};
use crate::node::pods::PodView;

/// The hub waits 5 s for the edge's answer.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// What decides where a pod's port is.
pub struct PodPorts {
    pub pods: PodView,
    /// `None` without the local view. The cluster's word counts then.
    pub addresses: Option<watch::Receiver<PodAddresses>>,
    /// Those of the agent and the kubelet, which no pod can have.
    pub reserved: [u16; 2],
}

impl PodPorts {
    /// Connects to the port.
    pub async fn connect(&self, asked: &PodPort) -> Result<TcpStream, Failure> {
        let pod = self.pods.find(&asked.namespace, &asked.name).await.filter(|pod| pod.metadata.uid == asked.uid);
        let pod = pod.ok_or_else(|| Failure::unavailable("the pod does not run there"))?;
        let address = self.address_of(&pod).ok_or_else(|| Failure::unavailable("the pod has no address"))?;
        let port = u16::try_from(asked.port).ok().filter(|&port| self.is_of_pod(&pod, address, port));
        let port = port.ok_or_else(|| {
            Failure::answer(Status::forbidden("the pod is on the device's network, and has no such containerPort"))
        })?;
        let connected = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(SocketAddr::new(address, port))).await;
        let socket = connected.map_err(Into::into).flatten().and_then(|it| it.set_nodelay(true).map(|()| it));
        socket.map_err(|error| Failure::unavailable(format!("cannot connect to the pod's port {port}: {error}")))
    }

    /// The address of a pod that has ended may be another's by now.
    fn address_of(&self, pod: &Pod) -> Option<IpAddr> {
        match &self.addresses {
            Some(addresses) => addresses.borrow().by_uid.get(&pod.metadata.uid)?.first().copied(),
            None => pod.status["podIP"].as_str().filter(|_| pod.status["phase"] == "Running")?.parse().ok(),
        }
    }

    /// At an address of the device, only the ports that the pod declares are its own. What listens on `localhost` never is.
    fn is_of_pod(&self, pod: &Pod, address: IpAddr, port: u16) -> bool {
        let address = address.to_canonical();
        if address.is_unspecified() || address == Ipv4Addr::LOCALHOST || address == Ipv6Addr::LOCALHOST {
            return false;
        }
        let mut declared = pod.all_containers().flat_map(|it| &it.ports).filter(|it| it.protocol == "TCP");
        let is_declared = declared.any(|it| it.container_port == u64::from(port)) && !self.reserved.contains(&port);
        is_declared || !(pod.spec.host_network || is_own(address))
    }
}
