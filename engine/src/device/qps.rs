//! Queue pairs: their numbers, their states, and posting to them.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use weft_rdmap::{
    Access, Fault, QpConfig, Qpn, QueuePair, ReceiveRequest, Refusal, SendRequest, SharedReceiveQueue, State,
};

use super::direct::ANYWHERE;
use super::errands::Errand;
use super::{BindOptions, Binding, Control, Device};
use crate::engine::Parting;
use crate::qp::QpInner;
use crate::{Error, Peer, Qp, Result};

pub const MAX_QPS: usize = 1 << INDEX_BITS;

/// A number is a slot, which is its process's, above an index.
const INDEX_BITS: u32 = 14;
const SLOTS: u16 = 1 << (24 - INDEX_BITS);
/// A process listens on this port plus its slot.
const FIRST_PORT: u16 = 20480;

/// With this many requests outstanding the program is streaming, and small ones wait to share a segment.
const STREAMING: usize = 8;
/// They leave once they make this many bytes, so that the peer has work while more are posted.
const BATCH: usize = 1400;
/// Roughly what an FPDU adds to its data.
const FPDU_OVERHEAD: usize = 24;

pub(super) fn port_of(qpn: Qpn) -> u16 {
    FIRST_PORT + (qpn.0 >> INDEX_BITS) as u16 % SLOTS
}

#[derive(Default)]
pub(super) struct QpTable {
    /// The port of our slot. Holding it makes the numbers unique among the processes that share an address.
    pub binding: Option<Binding>,
    slot: u32,
    qps: Vec<Option<Arc<Qp>>>,
    /// The longest free first, so that a number is not soon used again.
    free: VecDeque<usize>,
}

impl QpTable {
    pub fn get(&self, qpn: Qpn) -> Option<&Arc<Qp>> {
        self.qps.get(qpn.0 as usize % MAX_QPS)?.as_ref().filter(|qp| qp.qpn() == qpn)
    }
}

/// What `ibv_modify_qp` may change.
#[derive(Clone, Copy, Debug, Default)]
pub struct Change {
    pub state: Option<State>,
    pub rights: Option<Access>,
    /// With the move to `ReadyToReceive`.
    pub peer: Option<Peer>,
    pub ird: Option<u16>,
    pub ord: Option<u16>,
    pub rnr_retry: Option<u8>,
    pub min_rnr_timer: Option<u8>,
}

/// A send queue, locked for posting.
pub struct Sends<'a> {
    device: &'a Device,
    qp: &'a mut QpInner,
}

impl Sends<'_> {
    #[inline]
    pub fn post(&mut self, request: &SendRequest) -> std::result::Result<(), Refusal> {
        self.qp.pair.post_send(request, || self.device.now())
    }

    /// Whether [`Self::post`] would take `request`, given room.
    pub fn check(&self, request: &SendRequest) -> std::result::Result<(), Refusal> {
        self.qp.pair.check_send(request)
    }

    /// How many requests have not completed.
    pub fn outstanding(&self) -> usize {
        self.qp.pair.outstanding()
    }
}

impl Device {
    pub fn create_qp(self: &Arc<Self>, config: QpConfig) -> Result<Arc<Qp>> {
        let control = &mut *self.control();
        self.start(control)?;
        if control.qps.binding.is_none() {
            self.claim_slot(control)?;
        }
        let table = &mut control.qps;
        let is_fresh = table.qps.len() < MAX_QPS;
        let index = if is_fresh { table.qps.len() } else { *table.free.front().ok_or(Error(libc::ENOMEM))? };
        let qp = Arc::new(Qp::new(QueuePair::new(Qpn(table.slot << INDEX_BITS | index as u32), config)?));
        if is_fresh {
            table.qps.push(None);
        } else {
            table.free.pop_front();
        }
        table.qps[index] = Some(qp.clone());
        Ok(qp)
    }

    fn claim_slot(&self, control: &mut Control) -> Result<()> {
        let first = control.random.within(1..=SLOTS - 1);
        for slot in (first..SLOTS).chain(1..first) {
            match self.bind_with(control, SocketAddr::new(ANYWHERE, FIRST_PORT + slot), BindOptions::default()) {
                Ok(binding) => {
                    (control.qps.binding, control.qps.slot) = (Some(binding), slot.into());
                    return Ok(());
                }
                Err(Error(libc::EADDRINUSE)) => {}
                Err(error) => return Err(error),
            }
        }
        tracing::error!("{} processes have queue pairs on this address already; end some", SLOTS - 1);
        Err(Error(libc::ENOMEM))
    }

    /// Its connection acknowledges what was delivered, and closes.
    pub fn destroy_qp(&self, qp: &Qp) {
        let control = &mut *self.control();
        if control.qps.get(qp.qpn()).is_some() {
            self.part(qp, Parting::Abandoned);
            self.forget(control, qp.qpn(), true);
            let index = qp.qpn().0 as usize % MAX_QPS;
            control.qps.qps[index] = None;
            control.qps.free.push_back(index);
        }
    }

    /// Changes all or nothing.
    pub fn modify_qp(&self, qp: &Qp, change: &Change) -> Result<()> {
        use State::*;
        let control = &mut *self.control();
        let mut inner = qp.lock();
        let (from, home) = (inner.pair.state(), inner.home);
        let is_busy = inner.is_streaming && inner.peer.is_none() && inner.pair.outstanding() > 0;
        let to = change.state.unwrap_or(from);
        let is_allowed = matches!(
            (from, to),
            (_, Reset | Error)
                | (Reset | Init, Init)
                | (Init, ReadyToReceive)
                | (ReadyToReceive | ReadyToSend, ReadyToSend)
                | (ReadyToSend | Closing, Closing | Terminate)
        );
        if !is_allowed && change.state.is_some() {
            return Err(crate::Error::invalid("the queue pair cannot go from its state to that one"));
        }
        if change.ird.max(change.ord).is_some_and(|depth| depth > self.settings.read_depth.into()) {
            return Err(crate::Error::invalid("more outstanding Reads than the `read_depth` setting"));
        }
        let peer = change.peer.filter(|_| (from, to) == (Init, ReadyToReceive) && home.is_none());
        if let Some(peer) = peer {
            drop(inner);
            self.find_route(Some(peer.source), peer.address)?;
            self.listen_for_calls(control)?;
            inner = qp.lock();
            inner.peer = Some(peer);
        }
        inner.apply(change);
        if matches!(to, Init | ReadyToReceive | ReadyToSend) && inner.pair.state() == from {
            inner.pair.set_state(to);
        }
        drop(inner);

        match (change.state, home) {
            (Some(Reset), _) => {
                self.part(qp, Parting::Abandoned);
                self.forget(control, qp.qpn(), false);
                let mut inner = qp.lock();
                (inner.peer, inner.waiting_since, inner.deserted_since, inner.has_lost_peer, inner.depths) =
                    Default::default();
            }
            (Some(Terminate), _) => self.part(qp, Parting::Fault(Fault::Local)),
            (Some(Closing), Some(home)) => self.disconnect(home),
            (Some(Error), Some(home)) if is_busy => self.with_engine(home.engine, |engine| {
                if qp.lock().home.is_some() {
                    engine.stack.break_off(home.index);
                }
                qp.lock().pair.fail(&Fault::Closed, self.now());
            }),
            (Some(Error | Closing), _) => self.part(qp, Parting::Fault(Fault::Closed)),
            _ if peer.is_some() => self.attend(control, qp.qpn()),
            _ => {}
        }
        Ok(())
    }

    /// Fails or resets a queue pair, and closes its connection. The caller holds the control lock, so it cannot get a
    /// new one meanwhile.
    pub(super) fn part(&self, qp: &Qp, parting: Parting) {
        let home = qp.lock().home;
        let alone = |parting| match parting {
            Parting::Fault(fault) => drop(qp.lock().pair.fail(&fault, self.now())),
            Parting::Abandoned | Parting::Stopped(_) => drop(qp.lock().pair.abandon()),
        };
        match home {
            Some(home) => self.with_engine(home.engine, |engine| {
                let is_still_there = qp.lock().home.is_some();
                if is_still_there { engine.stack.finish(home.index, parting) } else { alone(parting) }
            }),
            None => alone(parting),
        }
    }

    /// Lets `post` add requests, and then has them sent.
    #[inline]
    pub fn post_sends<R>(&self, qp: &Qp, post: impl FnOnce(&mut Sends) -> R) -> R {
        let mut inner = qp.lock();
        let result = post(&mut Sends { device: self, qp: &mut inner });
        let Some(home) = inner.home.filter(|_| inner.is_streaming) else {
            if inner.peer.is_some() && inner.waiting_since.is_none() && inner.pair.outstanding() > 0 {
                inner.waiting_since = Some(self.now());
                self.errands.push(Errand::Attend(qp.qpn()));
                self.cores()[0].rouse();
            }
            return result;
        };
        let (requests, bytes) = inner.pair.untransmitted();
        let fills_segment = bytes as usize + (requests + 1) * FPDU_OVERHEAD >= inner.segment_size.min(BATCH);
        let may_wait = inner.pair.outstanding() > STREAMING && !fills_segment;
        self.ring(inner, home, may_wait);
        result
    }

    /// Lets `post` add receives, and then delivers a message that waited for one.
    #[inline]
    pub fn post_receives<R>(
        &self,
        qp: &Qp,
        post: impl FnOnce(&mut dyn FnMut(&ReceiveRequest) -> std::result::Result<(), Refusal>) -> R,
    ) -> R {
        let mut inner = qp.lock();
        let result = post(&mut |request| inner.pair.post_receive(request, || self.now()));
        if let Some(home) = inner.home.filter(|_| inner.pair.held().is_some()) {
            self.ring(inner, home, false);
        }
        result
    }

    /// Delivers the messages that waited, after receives were posted to a shared queue.
    #[inline]
    pub fn resume(&self, srq: &SharedReceiveQueue) {
        while let Some(qpn) = srq.next_waiting() {
            let qp = self.control().qps.get(qpn).cloned();
            qp.inspect(|qp| self.post_receives(qp, |_| ()));
        }
    }
}

impl QpInner {
    fn apply(&mut self, change: &Change) {
        self.pair.set_rights(change.rights.unwrap_or(self.pair.rights()));
        self.rnr_retry = change.rnr_retry.unwrap_or(self.rnr_retry);
        self.min_rnr_timer = change.min_rnr_timer.unwrap_or(self.min_rnr_timer);
        // What MPA has negotiated stands.
        if self.peer.is_some() || !self.is_streaming {
            self.depths.ird = change.ird.unwrap_or(self.depths.ird);
            self.depths.ord = change.ord.unwrap_or(self.depths.ord);
            self.pair.set_ord(self.depths.ord.max(1));
        }
    }
}
