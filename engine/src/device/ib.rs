//! The calls of the InfiniBand connection manager, with which RoCE connects. [`crate::ib`] shows their order.

use std::net::SocketAddr;

use weft_cm::ib::{self, LINUX_ACK_TIMEOUT};
use weft_cm::{Backlog, Bind};
use weft_os::Instant;
use weft_verbs::{AddressVector, QpType, Qpn, State};
use weft_wire::ip::as_v6;

use super::binding::Binding;
use super::state::Device;
use crate::ib::{CmId, Observer, Params, Route, rights_for};
use crate::ib_cm::{IbCm, Listener};
use crate::limits::backlog_for;
use crate::qp::{address_of, mtu_bytes, mtu_code};
use crate::{Change, Error, Qp, Result, RoceChange};

impl Device {
    /// `observer` hears of at most `backlog` requests whose events it still holds. Further clients have to repeat theirs.
    pub fn listen_ib(&self, binding: &mut Binding, backlog: usize, observer: Observer) -> Result<()> {
        if binding.is_listening {
            return Ok(());
        }
        if self.has_udp_ports() {
            self.claim_udp_port_to_listen(binding.bind.port)?;
        }
        // A listener shares its port with nobody.
        self.control().rebind(binding, Bind { reuse: false, ..binding.bind })?;

        let backlog = Backlog::new(backlog_for(backlog));
        let listener = Listener { observer, host_only: binding.host_only, lease: binding.lease.clone() };
        self.with_cm(|cm, _| cm.listen(binding.space, binding.bind.scope, binding.bind.port, backlog, listener))?;
        binding.is_listening = true;
        tracing::info!("listening on {}", binding.address());
        Ok(())
    }

    /// The path from a bound port to `remote`, with the link's path MTU and Linux's ACK timeout. It sends nothing.
    pub fn route_ib(&self, binding: &Binding, remote: SocketAddr) -> Result<Route> {
        let version = self.transport().kind.roce_version().ok_or(Error(libc::EOPNOTSUPP))?;
        let bound = Some(binding.address().ip()).filter(|ip| !ip.is_unspecified());
        Ok(Route {
            local_gid: as_v6(self.route(bound, remote.ip())?),
            remote_gid: as_v6(remote.ip()),
            version,
            traffic_class: self.settings.tos,
            hop_limit: self.settings.ttl,
            flow_label: 0,
            path_mtu: mtu_code(self.path_mtu()),
            ack_timeout: LINUX_ACK_TIMEOUT,
        })
    }

    /// Asks for a connection to a port at the end of `route`. `observer` hears how it fares.
    pub fn connect_ib(
        &self,
        binding: &Binding,
        route: Route,
        port: u16,
        params: &Params,
        observer: Observer,
    ) -> Result<CmId> {
        let (local, remote) = ends(binding, &route, port);
        self.call_cm(|cm, now| {
            let id = cm.manager.connect(binding.space, local, remote, route, params, now)?;
            cm.add(id, observer, binding.lease.clone());
            Ok(id)
        })
    }

    /// Asks which UD queue pair serves a port at the end of `route`. `observer` hears the answer.
    pub fn lookup_ib(
        &self,
        binding: &Binding,
        route: Route,
        port: u16,
        private_data: &[u8],
        observer: Observer,
    ) -> Result<CmId> {
        let (local, remote) = ends(binding, &route, port);
        self.call_cm(|cm, now| {
            let id = cm.manager.lookup(binding.space, local, remote, route, private_data, now)?;
            cm.add(id, observer, binding.lease.clone());
            Ok(id)
        })
    }

    /// Accepts a request, once its queue pair is ready. `observer` hears how it fares. Fails with `EINVAL` if the
    /// client has given up.
    pub fn accept_ib(&self, id: CmId, params: &Params, observer: Observer) -> Result<()> {
        self.call_cm(|cm, now| {
            cm.manager.accept(id, params, now)?;
            cm.observe(id, observer);
            Ok(())
        })
    }

    /// Answers a lookup. No event follows.
    pub fn answer_lookup_ib(&self, id: CmId, qpn: Qpn, qkey: u32, private_data: &[u8]) -> Result<()> {
        self.call_cm(|cm, now| cm.manager.answer_lookup(id, qpn.0, qkey, private_data, now))
    }

    /// Refuses a request, a reply or a lookup. No event follows.
    pub fn reject_ib(&self, id: CmId, private_data: &[u8]) -> Result<()> {
        self.call_cm(|cm, now| cm.manager.reject(id, private_data, now))
    }

    /// Tells the server that the client's queue pair is ready. No event follows.
    pub fn establish_ib(&self, id: CmId) -> Result<()> {
        self.call_cm(|cm, _| cm.manager.establish(id))
    }

    /// Takes data on an accepted connection in place of the client's word. Fails with `EISCONN` if that has come.
    pub fn notify_ib(&self, id: CmId) -> Result<()> {
        self.call_cm(|cm, _| cm.manager.notify_established(id))
    }

    /// Asks the peer to disconnect, or answers its request. It is never too late or too often to ask.
    pub fn disconnect_ib(&self, id: CmId) {
        self.answer_doorbells();
        let _ = self.with_cm(|cm, now| cm.manager.disconnect(id, now));
    }

    /// Disconnects or rejects if need be, and forgets the ID. Its observer hears nothing more.
    pub fn release_ib(&self, id: CmId) {
        self.answer_doorbells();
        let _ = self.with_cm(|cm, now| cm.release(id, now));
    }

    /// A route as a queue pair or an address handle takes it.
    pub fn ib_address(&self, route: &Route) -> Result<AddressVector> {
        address_of(route, &self.addresses()?).ok_or(Error(libc::EADDRNOTAVAIL))
    }

    /// The change that takes a connection's queue pair to `Init`, `ReadyToReceive` or `ReadyToSend`. It is known from
    /// the request or reply until the end.
    pub fn ib_qp_change(&self, id: CmId, to: State) -> Result<Change> {
        let agreed = self.call_cm(|cm, _| cm.manager.qp_attributes(id))?;
        let if_reliable = |value: u8| (agreed.qp_type == QpType::Rc).then_some(value);
        let depth = |asked: u8| if_reliable(asked.min(self.settings.read_depth)).map(u16::from);
        let only_state = Change { state: Some(to), ..Change::default() };

        match to {
            State::Init => Ok(Change { rights: Some(rights_for(agreed.max_dest_rd_atomic.into())), ..only_state }),
            State::ReadyToReceive => Ok(Change {
                ird: depth(agreed.max_dest_rd_atomic),
                min_rnr_timer: if_reliable(agreed.min_rnr_timer),
                roce: RoceChange {
                    address: Some(self.ib_address(&agreed.route)?),
                    peer_qpn: Some(Qpn(agreed.dest_qpn)),
                    path_mtu: Some(mtu_bytes(agreed.route.path_mtu)),
                    receive_psn: Some(agreed.rq_psn),
                    ..RoceChange::default()
                },
                ..only_state
            }),
            State::ReadyToSend => Ok(Change {
                ord: depth(agreed.max_rd_atomic),
                timeout: if_reliable(agreed.route.ack_timeout),
                retry_cnt: if_reliable(agreed.retry_count),
                rnr_retry: if_reliable(agreed.rnr_retry_count),
                roce: RoceChange { send_psn: Some(agreed.sq_psn), ..RoceChange::default() },
                ..only_state
            }),
            _ => Err(Error::invalid("a state on the way to no connection")),
        }
    }

    /// Takes a new queue pair to `ReadyToSend`, with [`Self::ib_qp_change`].
    pub fn ready_ib_qp(&self, id: CmId, qp: &Qp) -> Result<()> {
        let states = [State::Init, State::ReadyToReceive, State::ReadyToSend];
        states.into_iter().try_for_each(|state| self.modify_qp(qp, &self.ib_qp_change(id, state)?))
    }

    /// Runs a call on the manager. Fails with `EOPNOTSUPP` on iWARP, and with `ENETDOWN` if the link is not running.
    pub(super) fn with_cm<R>(&self, call: impl FnOnce(&mut IbCm, Instant) -> R) -> Result<R> {
        if !self.speaks_roce() {
            return Err(Error(libc::EOPNOTSUPP));
        }

        let mut call = Some(call);
        let mut result = None;
        self.with_roce(0, |carrier| carrier.with_cm(&mut |cm, now| result = call.take().map(|call| call(cm, now))))?;
        result.ok_or(Error(libc::ENETDOWN))
    }

    fn call_cm<R>(&self, call: impl FnOnce(&mut IbCm, Instant) -> Result<R, ib::Error>) -> Result<R> {
        Ok(self.with_cm(call)??)
    }
}

/// The addresses that the server's program will see.
fn ends(binding: &Binding, route: &Route, port: u16) -> (SocketAddr, SocketAddr) {
    let local = SocketAddr::new(route.local_gid.to_canonical(), binding.bind.port);
    (local, SocketAddr::new(route.remote_gid.to_canonical(), port))
}
