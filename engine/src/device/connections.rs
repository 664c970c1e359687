//! The connection manager's calls: route, listen, connect, accept, reject and disconnect.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use weft_cm::{Endpoint, Greeting, Policy};
use weft_rdmap::{Fault, Qpn, State};
use weft_tcp::{Interface, Route, Tuple};
use weft_wire::{Mac, mpa};

use super::{Binding, Control, Device, MAX_QPS};
use crate::engine::{Dial, Listener, Parting};
use crate::settings::{LinkSpec, Rtr};
use crate::{CmObserver, ConnectionId, Error, Qp, Result};

/// The backlog of a listener that names none.
const DEFAULT_BACKLOG: usize = 1024;

/// One side's part in a connection.
#[derive(Clone, Debug)]
pub struct Offer {
    pub qpn: Qpn,
    pub greeting: Greeting,
    /// How long the peer's Sends may wait here for a receive, from 0 to 7, which is for ever.
    pub rnr_retry: u8,
}

impl Device {
    /// The address from which `destination` is reached. This does not start the link.
    pub fn route(&self, source: Option<IpAddr>, destination: IpAddr) -> Result<IpAddr> {
        self.find_route(source, destination).map(|route| route.source)
    }

    pub(super) fn find_route(&self, source: Option<IpAddr>, destination: IpAddr) -> Result<Route> {
        let unstarted;
        let interface = match self.running.get() {
            Some(running) => &running.interface,
            None => {
                let addresses = self.addresses()?.to_vec();
                let gateways = super::links::gateways(&self.settings).map_err(|error| Error(error.errno))?;
                unstarted = Interface { mac: Mac::default(), addresses, gateways, vlan: None, mtu: 0 };
                &unstarted
            }
        };
        if let Some(source) = source.filter(|&source| !interface.owns(source)) {
            return Err(self.explain_foreign(source));
        }
        let is_local = self.settings.link == LinkSpec::Local
            && self.running.get().is_none_or(|running| running.sharing == weft_link::Sharing::Host);
        interface.route(source, destination).filter(|route| !is_local || route.hop.is_none()).ok_or_else(|| {
            match is_local {
                true => tracing::error!(
                    "{destination} is not this host's address; to reach other hosts, give --link and --addr"
                ),
                false => {
                    tracing::error!("there is no route to {destination}; give an --addr on its subnet, or a --gateway")
                }
            }
            Error(libc::ENETUNREACH)
        })
    }

    pub(super) fn explain_foreign(&self, address: IpAddr) -> Error {
        // Not an error: programs try each of the host's addresses to find their devices.
        tracing::warn!("{address} is not one of weft0's addresses; `ibv_devinfo -v` lists them");
        Error(libc::EADDRNOTAVAIL)
    }

    pub(super) fn policy(&self) -> Policy {
        let settings = &self.settings;
        Policy {
            revision: settings.mpa_rev,
            is_direct: false,
            crc: settings.crc,
            markers: settings.markers,
            peer_to_peer: settings.peer_to_peer,
            rtr: match settings.rtr {
                Rtr::Read => mpa::Rtr::READ,
                Rtr::Write => mpa::Rtr::WRITE,
                Rtr::Send => mpa::Rtr::SEND,
            },
            read_depth: settings.read_depth.into(),
            timeout: settings.ep_timeout,
        }
    }

    /// `observer` hears of at most `backlog` requests that have not been answered. More wait their turn.
    pub fn listen(&self, binding: &mut Binding, backlog: usize, tos: Option<u8>, observer: CmObserver) -> Result<()> {
        let backlog = if backlog == 0 { DEFAULT_BACKLOG } else { backlog.min(MAX_QPS) };
        self.listen_with(&mut self.control(), binding, backlog, self.policy(), tos, observer)?;
        tracing::info!("listening on {}", binding.address());
        Ok(())
    }

    pub(super) fn listen_with(
        &self,
        control: &mut Control,
        binding: &mut Binding,
        backlog: usize,
        policy: Policy,
        tos: Option<u8>,
        observer: CmObserver,
    ) -> Result<()> {
        if binding.listener.is_some() {
            return Ok(());
        }
        control.ports.make_exclusive(binding)?;
        let (scope, lease, seats) = (binding.scope, binding.lease.clone(), Arc::new(AtomicUsize::new(backlog)));
        let listener =
            Arc::new(Listener { scope, policy, tos: tos.unwrap_or(self.settings.tos), observer, lease, seats });
        self.cores().iter().for_each(|core| core.lock().stack.lobby.add(listener.clone()));
        binding.listener = Some(listener);
        Ok(())
    }

    pub fn connect(
        self: &Arc<Self>,
        binding: &Binding,
        remote: SocketAddr,
        tos: Option<u8>,
        offer: Offer,
        observer: CmObserver,
    ) -> Result<ConnectionId> {
        let control = &mut *self.control();
        self.start(control)?;
        let qp = offered_qp(control, &offer)?;
        self.dial(binding, remote, tos, Endpoint::active(self.policy(), offer.greeting)?, qp, observer)
    }

    pub(super) fn dial(
        &self,
        binding: &Binding,
        remote: SocketAddr,
        tos: Option<u8>,
        endpoint: Endpoint,
        qp: Arc<Qp>,
        observer: CmObserver,
    ) -> Result<ConnectionId> {
        let bound = binding.address();
        let Route { source, hop } = self.find_route(Some(bound.ip()).filter(|ip| !ip.is_unspecified()), remote.ip())?;
        let local = SocketAddr::new(source, bound.port());
        let engine = self.running.get().map_or(0, |running| running.rss.queue_for(remote, local));
        let (tuple, tos, lease) = (Tuple::new(local, remote), tos.unwrap_or(self.settings.tos), binding.lease.clone());
        self.with_engine(engine, |engine| engine.stack.dial(Dial { tuple, hop, tos, endpoint, qp, observer, lease }))
    }

    /// Fails with `ECONNRESET` if the peer has given up meanwhile.
    pub fn accept(&self, connection: ConnectionId, offer: Offer, observer: CmObserver) -> Result<()> {
        let control = self.control();
        let qp = offered_qp(&control, &offer)?;
        self.with_engine(connection.engine, |engine| {
            engine.stack.accept(connection, offer.greeting, &qp, observer)?;
            engine.stack.announce_queued();
            Ok(())
        })
    }

    pub fn reject(&self, connection: ConnectionId, private_data: Vec<u8>) -> Result<()> {
        self.with_engine(connection.engine, |engine| engine.stack.reject(connection, private_data))
    }

    /// Sends what is posted, and then closes. It is never too late or too often to ask.
    pub fn disconnect(&self, connection: ConnectionId) {
        self.with_engine(connection.engine, |engine| engine.stack.disconnect(connection));
    }

    /// Closes or rejects a connection whose program has lost interest. Its observer hears nothing more.
    pub fn release(&self, connection: ConnectionId) {
        self.with_engine(connection.engine, |engine| engine.stack.release(connection, Parting::Fault(Fault::Closed)));
    }
}

/// The queue pair that an offer names, if it is free to be connected.
fn offered_qp(control: &Control, offer: &Offer) -> Result<Arc<Qp>> {
    let qp = control.qps.get(offer.qpn).ok_or_else(|| Error::invalid("there is no queue pair of that number"))?;
    let mut inner = qp.lock();
    if inner.home.is_some() || inner.peer.is_some() || inner.pair.state() == State::Error {
        return Err(Error::invalid("the queue pair is connected already, or has failed"));
    }
    (inner.rnr_retry, inner.rnr_timer) = (offer.rnr_retry, 0);
    Ok(qp.clone())
}
