//! What the device asks of this link before it has a carrier.

use std::net::IpAddr;

use ipnet::IpNet;
use weft_config::{Settings, Transport};
use weft_link::OpenError;
use weft_link::steering::Rss;

use super::{host, tcp};
use crate::carrier::{CarrierKind, Carriers, Cx, Network, Routing};
use crate::roce::udp;

/// The kernel's sockets, which need no privilege.
pub(crate) struct Kind;

impl CarrierKind for Kind {
    fn addresses(&self, _: &Settings) -> Result<Vec<IpNet>, OpenError> {
        Ok(host::addresses())
    }

    fn gateways(&self, _: &Settings) -> Result<Vec<IpAddr>, OpenError> {
        Ok(Vec::new())
    }

    fn mtu(&self, settings: &Settings) -> u16 {
        let mtu = host::mtu().unwrap_or(settings.mtu);
        // RoCE's two ends must agree on it, and cannot find out what the path between them carries.
        if settings.transport == Transport::Iwarp { mtu } else { mtu.min(settings.mtu) }
    }

    fn routing(&self) -> Routing {
        Routing::Kernel
    }

    fn is_slow_to_start(&self, _: &Settings) -> bool {
        false
    }

    fn open(&self, settings: &Settings, contexts: Vec<Cx>) -> Result<Carriers, OpenError> {
        let network = Network { rss: Rss::software(contexts.len()), mtu: self.mtu(settings), interface: None };
        let carriers = match settings.transport {
            Transport::Iwarp => tcp::open(contexts)?,
            Transport::Roce | Transport::RoceV1 => udp::open(contexts, network.mtu)?,
        };
        Ok((carriers, network))
    }
}
