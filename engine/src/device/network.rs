//! The device's addresses, and the routes from them.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use weft_net::{Interface, Route};
use weft_os::lock;
use weft_wire::Mac;

use super::state::Device;
use crate::carrier::{AddressList, Network, Routing};
use crate::kernel::host;
use crate::{Error, Result};

/// The host's addresses are read again when the list is older than this, or lacks one that is asked for.
const ADDRESS_LIST_AGE: Duration = Duration::from_millis(100);

impl Device {
    /// `None` unless the link is open.
    pub(super) fn network(&self) -> Option<Arc<Network>> {
        lock(&self.network).clone()
    }

    pub(super) fn set_network(&self, network: Network) -> Arc<Network> {
        lock(&self.network).insert(Arc::new(network)).clone()
    }

    /// The next link may be a switch that has come back with other addresses.
    pub(super) fn forget_network(&self) {
        *lock(&self.network) = None;
        if !self.has_host_addresses() {
            *lock(&self.addresses) = AddressList::default();
        }
    }

    fn routing(&self) -> Routing {
        let has_own_interface = self.network().is_some_and(|network| network.interface.is_some());
        if has_own_interface { Routing::Own } else { self.carrier_kind.routing() }
    }

    /// Whether it reaches only the host's other processes.
    pub fn is_on_local_link(&self) -> bool {
        self.routing() == Routing::HostOnly
    }

    /// Whether its addresses and interfaces are the host's, as on the local link and the kernel's.
    pub fn has_host_addresses(&self) -> bool {
        self.routing() != Routing::Own
    }

    /// The device's addresses, which are its GIDs. Where they are the host's, they grow with those. This does not start
    /// the link.
    pub fn addresses(&self) -> Result<Vec<IpNet>> {
        match self.network().as_ref().and_then(|network| network.interface.as_ref()) {
            Some(interface) => Ok(interface.addresses.clone()),
            None => self.addresses_no_older_than(ADDRESS_LIST_AGE),
        }
    }

    fn addresses_no_older_than(&self, age: Duration) -> Result<Vec<IpNet>> {
        let may_change = self.has_host_addresses();
        let now = self.now();
        let mut list = lock(&self.addresses);

        if list.read_at.is_none_or(|read_at| may_change && now - read_at >= age) {
            let found = self.carrier_kind.addresses(&self.settings).map_err(|error| {
                tracing::error!("{error}");
                Error(error.errno)
            })?;

            let known: foldhash::HashSet<IpAddr> = list.known.iter().map(IpNet::addr).collect();
            list.known.extend(found.iter().filter(|net| !known.contains(&net.addr())));
            list.present = found;
            list.read_at = Some(now);
        }
        Ok(list.known.clone())
    }

    /// Those that count as this host's. One that it has lost may now be another's, unless the link reaches no other.
    fn host_addresses(&self, age: Duration) -> Result<Vec<IpNet>> {
        if self.is_on_local_link() {
            return self.addresses_no_older_than(age);
        }

        self.addresses_no_older_than(age.min(ADDRESS_LIST_AGE))?;
        Ok(lock(&self.addresses).present.clone())
    }

    /// The addresses and routes by which calls are judged. `wanted` are the addresses that the caller is after.
    fn interface(&self, wanted: &[IpAddr]) -> Result<Interface> {
        let unstarted =
            |addresses, gateways| Interface { mac: Mac::default(), addresses, gateways, vlan: None, mtu: 0 };

        if self.has_host_addresses() {
            let known = unstarted(self.host_addresses(Duration::MAX)?, Vec::new());
            if wanted.iter().all(|&address| known.owns(address)) {
                return Ok(known);
            }
            return Ok(unstarted(self.host_addresses(Duration::ZERO)?, Vec::new()));
        }

        match self.network().and_then(|network| network.interface.clone()) {
            Some(interface) => Ok(interface),
            None => {
                let addresses = self.addresses()?;
                let gateways = self.carrier_kind.gateways(&self.settings).map_err(|error| Error(error.errno))?;
                Ok(unstarted(addresses, gateways))
            }
        }
    }

    /// Whether the address is one of the device's. This does not start the link.
    pub fn owns(&self, address: IpAddr) -> bool {
        self.interface(&[address]).is_ok_and(|interface| interface.owns(address))
    }

    /// The address from which `destination` is reached. This does not start the link.
    pub fn route(&self, source: Option<IpAddr>, destination: IpAddr) -> Result<IpAddr> {
        self.find_route(source, destination).map(|route| route.source)
    }

    pub(super) fn find_route(&self, source: Option<IpAddr>, destination: IpAddr) -> Result<Route> {
        // On the kernel link most destinations are other hosts, so an unknown one is no reason to read the list again.
        let interface = match self.routing() {
            Routing::Kernel => self.interface(source.as_slice())?,
            Routing::Own | Routing::HostOnly => self.interface(&[source.unwrap_or(destination), destination])?,
        };
        if let Some(source) = source.filter(|&source| !interface.owns(source)) {
            return Err(self.explain_foreign(source));
        }

        // As in Linux, all of 127.0.0.0/8 is reached from 127.0.0.1.
        let localhost = IpAddr::V4(Ipv4Addr::LOCALHOST);
        let is_from_localhost = destination.is_ipv4() && destination.is_loopback() && interface.owns(localhost);
        let source = source.or(is_from_localhost.then_some(localhost));

        if self.routing() == Routing::Kernel && !interface.owns(destination) {
            return self.kernels_route(source, destination);
        }

        let is_local = self.is_on_local_link();
        match interface.route(source, destination) {
            Some(route) if !is_local || route.hop.is_none() => return Ok(route),
            _ if is_local => {
                tracing::error!(
                    "{destination} is not this host's address; to reach other hosts, give `--link kernel`, or a DPDK port with --link and --addr"
                )
            }
            _ => tracing::error!("there is no route to {destination}; give an --addr on its subnet, or a --gateway"),
        }
        Err(Error(libc::ENETUNREACH))
    }

    /// The route that the kernel would take. It finds the next hop itself.
    fn kernels_route(&self, source: Option<IpAddr>, destination: IpAddr) -> Result<Route> {
        let source = host::source_toward(source, destination).map_err(|errno| {
            tracing::error!("{destination} cannot be reached: {errno}; `ip route get {destination}` shows the route");
            Error::from(errno)
        })?;

        // The kernel may have chosen an address that is newer than our list, and has no GID yet.
        self.interface(&[source])?;
        Ok(Route { source, hop: Some(destination) })
    }

    pub(super) fn explain_foreign(&self, address: IpAddr) -> Error {
        // Not an error: programs try each of the host's addresses to find their devices.
        tracing::warn!("{address} is not one of weft0's addresses; `ibv_devinfo -v` lists them");
        Error(libc::EADDRNOTAVAIL)
    }
}
