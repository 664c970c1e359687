//! The connection manager's calls: listen, connect, accept, reject and disconnect.

use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use weft_cm::{Backlog, Bind, ConnParams, Endpoint, Policy};
use weft_config::Rtr;
use weft_verbs::Qpn;
use weft_wire::mpa;

use super::binding::Binding;
use super::core::Core;
use super::state::{Control, Device};
use crate::carrier::{ConnectArgs, Listener, Op};
use crate::limits::backlog_for;
use crate::{CmObserver, ConnectionId, Error, Qp, Result};

/// How long [`Device::start_time_wait`] waits. A program that has no use for the end of that wait has destroyed its id
/// by then.
const TIME_WAIT: Duration = Duration::from_secs(2);

/// One side's part in a connection.
#[derive(Clone, Debug)]
pub struct Offer {
    /// Its queue pair.
    pub qpn: Qpn,
    /// What it tells the peer.
    pub params: ConnParams,
    /// How long the peer's Sends may wait here for a receive, from 0 to 7, which is for ever.
    pub rnr_retry: u8,
}

impl Device {
    /// What the settings ask of a connection.
    pub(super) fn policy(&self) -> Policy {
        let settings = &self.settings;
        let has_wire = !self.is_on_local_link();
        Policy {
            revision: settings.mpa_rev,
            is_by_qpn: false,
            crc: settings.crc && has_wire,
            markers: settings.markers && has_wire,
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

    /// `observer` hears of at most `backlog` requests whose events it still holds. More wait their turn.
    pub fn listen(&self, binding: &mut Binding, backlog: usize, tos: Option<u8>, observer: CmObserver) -> Result<()> {
        self.listen_with(&mut self.control(), binding, backlog_for(backlog), self.policy(), tos, observer)?;
        tracing::info!("listening on {}", binding.address());
        Ok(())
    }

    /// [`Self::listen`] for a caller that holds the control lock. It does nothing if the binding listens already.
    pub(super) fn listen_with(
        &self,
        control: &mut Control,
        binding: &mut Binding,
        backlog: usize,
        policy: Policy,
        tos: Option<u8>,
        observer: CmObserver,
    ) -> Result<()> {
        if binding.is_listening {
            return Ok(());
        }
        // A listener shares its port with nobody.
        control.rebind(binding, Bind { reuse: false, ..binding.bind })?;

        let Bind { scope, port, .. } = binding.bind;
        let tos = tos.unwrap_or(self.settings.tos);
        let backlog = Backlog::new(backlog);
        let listener = Listener { policy, tos, host_only: binding.host_only, observer, lease: binding.lease.clone() };

        // An engine must not take a turn between the two steps, or it would accept connections for no listener.
        let mut opened = Ok(());
        self.each_iwarp(|carrier| {
            opened = opened.and_then(|()| carrier.open_listener(scope, port, tos));
            carrier.listeners().add(scope, port, backlog.clone(), listener.clone());
        });
        opened.inspect_err(|_| self.end_listener(binding.address()))?;
        binding.is_listening = true;
        Ok(())
    }

    /// Ends the iWARP listener that is bound to `address`, on every engine.
    pub(super) fn end_listener(&self, address: SocketAddr) {
        for index in 0..self.cores().len() {
            let _ = self.with_iwarp(index, |carrier| {
                carrier.close_listener(address);
                carrier.listeners().remove(address, self.now());
            });
        }
    }

    /// Connects to `remote` from a bound port. `observer` hears how that ends.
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
        let qp = self.offered_qp(&offer)?;
        self.open_connection(binding, remote, tos, Endpoint::active(self.policy(), offer.params)?, qp, observer)
    }

    pub(super) fn open_connection(
        &self,
        binding: &Binding,
        remote: SocketAddr,
        tos: Option<u8>,
        endpoint: Endpoint,
        qp: Arc<Qp>,
        observer: CmObserver,
    ) -> Result<ConnectionId> {
        let (engine, args) = self.prepare_connect(binding, remote, tos, observer)?;
        self.with_iwarp(engine, |carrier| carrier.connect(args, endpoint, qp))?
    }

    /// Routes a connection from a bound port. Returns the engine that the peer's frames will come to.
    pub(super) fn prepare_connect(
        &self,
        binding: &Binding,
        remote: SocketAddr,
        tos: Option<u8>,
        observer: CmObserver,
    ) -> Result<(usize, ConnectArgs)> {
        let bound = binding.address();
        let source = Some(bound.ip()).filter(|ip| !ip.is_unspecified());
        let route = self.find_route(source, remote.ip())?;

        let local = SocketAddr::new(route.source, bound.port());
        let engine = self.network().map_or(0, |network| network.rss.queue_for(remote, local));
        let tos = tos.unwrap_or(self.settings.tos);
        Ok((engine, ConnectArgs { local, remote, hop: route.hop, tos, observer, lease: binding.lease.clone() }))
    }

    /// Fails with `ECONNRESET` if the peer has given up meanwhile.
    pub fn accept(&self, connection: ConnectionId, offer: Offer, observer: CmObserver) -> Result<()> {
        let _control = self.control();
        let qp = self.offered_qp(&offer)?;
        self.control_connection(connection, Op::Accept { ours: offer.params, qp: &qp, observer })
    }

    /// Fails with `ECONNRESET` if the peer has given up meanwhile.
    pub fn reject(&self, connection: ConnectionId, private_data: Vec<u8>) -> Result<()> {
        self.control_connection(connection, Op::Reject(private_data))
    }

    /// Sends what is posted, and then closes. It is never too late or too often to ask.
    pub fn disconnect(&self, connection: ConnectionId) {
        let _ = self.control_connection(connection, Op::Disconnect);
    }

    /// Closes or rejects a connection whose program has lost interest. Its observer hears nothing more.
    pub fn release(&self, connection: ConnectionId) {
        self.answer_doorbells();
        let _ = self.control_connection(connection, Op::Release);
    }

    pub(super) fn control_connection(&self, connection: ConnectionId, op: Op) -> Result<()> {
        self.with_iwarp(connection.engine(), |carrier| carrier.control(connection, op))?
    }

    /// Calls `on_exit` two seconds from now, unless it has been dropped by then. It must not call the device.
    pub fn start_time_wait(&self, on_exit: Weak<dyn Fn() + Send + Sync>) {
        let mut control = self.control();
        let end = self.now() + TIME_WAIT;
        control.ports.time_waits.push_back((end, on_exit));
        self.deferred.schedule(end);

        // A sleeping thread does not know of the new deadline.
        self.cores().iter().take(1).for_each(Core::wake);
    }

    /// Ends the waits that are due, and schedules the next.
    pub(super) fn end_time_waits(&self, control: &mut Control) {
        let now = self.now();
        let waits = &mut control.ports.time_waits;
        while let Some((end, on_exit)) = waits.front() {
            match on_exit.upgrade() {
                Some(_) if *end > now => return self.deferred.schedule(*end),
                Some(on_exit) => on_exit(),
                None => {}
            }
            waits.pop_front();
        }
    }

    /// The queue pair that an offer names, if it is free to be connected.
    fn offered_qp(&self, offer: &Offer) -> Result<Arc<Qp>> {
        let qp = self.qps.get(offer.qpn).ok_or_else(|| Error::invalid("there is no queue pair of that number"))?;
        qp.lock().offer_to_cm(offer.rnr_retry)?;
        Ok(qp)
    }
}
