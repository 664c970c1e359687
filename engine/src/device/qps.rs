//! Making, changing and destroying queue pairs.

use std::net::SocketAddr;
use std::sync::Arc;

use weft_cm::by_qpn::Input;
use weft_cm::ib::IdPrefix;
use weft_verbs::{QpConfig, QpType, QueuePair, State, Transition};

use super::binding::BindOptions;
use super::by_qpn::ANYWHERE;
use super::qp_table::{FIRST_PORT, SLOTS};
use super::state::{Control, Device};
use crate::carrier::{DetachReason, Op};
use crate::qp::{Path, PathEvent};
use crate::{Change, ConnectionId, Error, Qp, Result};

impl Device {
    /// Makes a queue pair in the reset state. This starts the link.
    pub fn create_qp(self: &Arc<Self>, config: QpConfig) -> Result<Arc<Qp>> {
        if config.qp_type != QpType::Rc && !self.speaks_roce() {
            tracing::warn!("iWARP has only reliable connections (RC); for UC or UD, give --transport roce");
            return Err(Error(libc::EOPNOTSUPP));
        }

        let control = &mut *self.control();
        self.start(control)?;
        if control.qps.needs_slot() {
            self.claim_slot(control)?;
            // Peers can then tell that this process or a queue pair has gone, even before any has reached RTR. On a
            // network that waits, so that a program that uses only rdma_cm has no port open but its own.
            let listens_already = control.qps.bindings.iter().any(|binding| binding.is_listening);
            if self.is_on_local_link() || listens_already {
                self.listen_for_peers(control)?;
            }
        }
        let qpn = control.qps.allocate().ok_or(Error(libc::ENOMEM))?;
        let (pair, queues) = QueuePair::new(qpn, config).inspect_err(|_| control.qps.free(qpn))?;
        let qp = Arc::new(Qp::new(pair, queues));
        if self.speaks_roce() {
            self.add_roce_qp(&qp).inspect_err(|_| control.qps.free(qpn))?;
        }
        self.qps.insert(qp.clone());
        Ok(qp)
    }

    /// Takes one more slot. On RoCE the first also numbers the IDs of the connection manager, which starts then.
    pub(super) fn claim_slot(&self, control: &mut Control) -> Result<()> {
        // In a random order, because the taken slots would form long runs if each process tried the next.
        // On RoCE, the last number of the last slot stands for multicast.
        let usable = SLOTS - u16::from(self.speaks_roce());
        let mut slots: Vec<u16> = (1..usable).collect();
        while !slots.is_empty() {
            let pick = control.random.within(0..=slots.len() as u16 - 1);
            let slot = slots.swap_remove(pick.into());
            match self.bind_with(control, SocketAddr::new(ANYWHERE, FIRST_PORT + slot), BindOptions::default()) {
                Ok(binding) => {
                    if self.speaks_roce() && control.qps.bindings.is_empty() {
                        let id_prefix = IdPrefix { value: slot, bits: SLOTS.ilog2() as u8 };
                        self.with_roce(0, |carrier| carrier.start_cm(id_prefix))?;
                    }
                    control.qps.bindings.push(binding);
                    return Ok(());
                }
                Err(Error(libc::EADDRINUSE)) => {}
                Err(error) => return Err(error),
            }
        }
        tracing::error!(
            "all {} slots for queue pair numbers on this address are taken; end some processes",
            usable - 1
        );
        Err(Error(libc::ENOMEM))
    }

    /// Its connection sends what can leave at once, acknowledges what was delivered, and closes.
    pub fn destroy_qp(&self, qp: &Qp) {
        self.send_posted(qp);

        let control = &mut *self.control();
        if !self.qps.remove(qp) {
            return;
        }

        if self.speaks_roce() {
            self.remove_roce_qp(qp);
        } else {
            self.reset_qp(control, qp);
            self.run_connector(control, Input::Destroyed(qp.qpn()));
        }
        control.qps.free(qp.qpn());
    }

    /// Changes all or nothing.
    pub fn modify_qp(&self, qp: &Qp, change: &Change) -> Result<()> {
        if change.ird.max(change.ord).is_some_and(|depth| depth > self.settings.read_depth.into()) {
            return Err(Error::invalid("more outstanding Reads than the `read_depth` setting"));
        }
        if change.state.is_some_and(|to| to != State::ReadyToSend) {
            self.send_posted(qp);
        }

        if self.speaks_roce() { self.modify_roce_qp(qp, change) } else { self.modify_iwarp_qp(qp, change) }
    }

    fn modify_iwarp_qp(&self, qp: &Qp, change: &Change) -> Result<()> {
        let control = &mut *self.control();
        let (from, path) = {
            let inner = qp.lock();
            (qp.state(), inner.path())
        };

        if change.state.is_some_and(|to| from.after(Transition::Modify(to)).is_none()) {
            return Err(Error::invalid("the queue pair cannot go from its state to that one"));
        }

        let takes_peer = from == State::Init && change.state == Some(State::ReadyToReceive) && path == Path::None;
        let peer = change.peer.filter(|_| takes_peer);
        if let Some(peer) = peer {
            self.find_route(Some(peer.source), peer.address)?;
            self.listen_for_peers(control)?;
            qp.lock().change_path(PathEvent::PeerNamed(peer));
        }
        apply(change, qp);

        if let Some(to) = change.state {
            self.enter_state(control, qp, to);
        }
        if peer.is_some() || change.timeout.is_some() || change.retry_cnt.is_some() {
            self.update_connector(control, qp.qpn());
        }
        Ok(())
    }

    fn enter_state(&self, control: &mut Control, qp: &Qp, to: State) {
        let inner = qp.lock();
        let connection = inner.connection();
        let is_busy = matches!(inner.path(), Path::Cm(_)) && qp.pair.has_sends();
        drop(inner);

        match (to, connection) {
            // If an engine has moved it on meanwhile, it stays there.
            (State::Init | State::ReadyToReceive | State::ReadyToSend, _) => {
                qp.lock().transition(Transition::Modify(to));
            }
            (State::Reset, _) => self.reset_qp(control, qp),
            (State::SendQueueError, _) => self.detach(qp, DetachReason::Terminate),
            (State::SendQueueDrain, Some(connection)) => self.disconnect(connection),
            (State::Error, _) if is_busy => self.detach(qp, DetachReason::Abort),
            (State::Error | State::SendQueueDrain, _) => self.detach(qp, DetachReason::Flush),
        }
    }

    fn reset_qp(&self, control: &mut Control, qp: &Qp) {
        self.detach(qp, DetachReason::Reset);

        let mut inner = qp.lock();
        let had_peer = inner.peer().is_some();
        inner.change_path(PathEvent::Reset);
        inner.depths = Default::default();
        inner.retries = Default::default();
        drop(inner);

        if had_peer {
            self.run_connector(control, Input::Stopped(qp.qpn()));
        }
    }

    /// Fails or resets a queue pair, and closes its connection. The caller holds the control lock, so it cannot get a
    /// new one meanwhile.
    pub(super) fn detach(&self, qp: &Qp, reason: DetachReason) {
        let connection = qp.lock().connection();
        let detach_if_attached = |id: ConnectionId| {
            self.with_iwarp(id.engine(), |carrier| {
                // The connection may have ended before the engine could be had.
                let is_attached = qp.lock().connection().is_some();
                if is_attached {
                    let _ = carrier.control(id, Op::Detach(reason));
                }
                is_attached
            })
        };

        let engine_has_detached = connection.is_some_and(|id| detach_if_attached(id) == Ok(true));
        if !engine_has_detached {
            qp.lock().with_queues(|queues| reason.apply(queues, self.now()));
        }
    }
}

/// Takes over all but the state and the peer.
fn apply(change: &Change, qp: &Qp) {
    let mut inner = qp.lock();
    if let Some(rights) = change.rights {
        qp.pair.attributes.set_rights(rights);
    }

    let retries = &mut inner.retries;
    retries.timeout = change.timeout.unwrap_or(retries.timeout);
    retries.retry_cnt = change.retry_cnt.unwrap_or(retries.retry_cnt);
    retries.rnr_retry = change.rnr_retry.unwrap_or(retries.rnr_retry);
    retries.min_rnr_timer = change.min_rnr_timer.unwrap_or(retries.min_rnr_timer);

    // What MPA has negotiated for rdma_cm stands.
    if !matches!(inner.path(), Path::Cm(_)) {
        inner.depths.ird = change.ird.unwrap_or(inner.depths.ird);
        inner.depths.ord = change.ord.unwrap_or(inner.depths.ord);
        qp.pair.attributes.set_ord(inner.depths.ord.max(1));
    }
}
