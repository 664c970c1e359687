//! What the device asks of this carrier before there is one.

use std::net::IpAddr;

use ipnet::IpNet;
use weft_config::{Settings, Transport};
use weft_link::OpenError;
use weft_link::steering::Rss;
use weft_local::LocalLink;

use super::carrier::Local;
use crate::carrier::{Carrier, CarrierKind, Carriers, Cx, Network, Routing};
use crate::roce::rings;

/// Rings in shared memory, to this user's other processes on the host.
pub(crate) struct Kind;

impl CarrierKind for Kind {
    fn addresses(&self, _: &Settings) -> Result<Vec<IpNet>, OpenError> {
        Ok(weft_local::addresses())
    }

    fn gateways(&self, _: &Settings) -> Result<Vec<IpAddr>, OpenError> {
        Ok(Vec::new())
    }

    fn mtu(&self, _: &Settings) -> u16 {
        rings::MTU
    }

    fn routing(&self) -> Routing {
        Routing::HostOnly
    }

    fn wakes_programs(&self, settings: &Settings) -> bool {
        settings.transport == Transport::Iwarp
    }

    fn is_slow_to_start(&self, _: &Settings) -> bool {
        false
    }

    fn open(&self, settings: &Settings, contexts: Vec<Cx>) -> Result<Carriers, OpenError> {
        let links: Result<Vec<_>, _> = contexts.iter().map(|_| LocalLink::open()).collect();
        let links = links.map_err(|error| OpenError { errno: error.errno(), message: error.to_string() })?;
        LocalLink::share_connections(&links);
        let network = Network { rss: Rss::software(links.len()), mtu: self.mtu(settings), interface: None };

        let mut carriers: Vec<Box<dyn Carrier>> = Vec::new();
        for (link, cx) in links.into_iter().zip(contexts) {
            carriers.push(match settings.transport {
                Transport::Iwarp => Box::new(Local::new(link, cx)?),
                Transport::Roce | Transport::RoceV1 => rings::open(link, cx)?,
            });
        }
        Ok((carriers, network))
    }
}
