//! A queue pair joins its connection when MPA has agreed the terms, and leaves it when either ends.

use weft_cm::by_qpn::Carried;
use weft_cm::{Agreement, Failure, Input};
use weft_iwarp::{Fault, Opcodes, Rdmap, Start, Terms};
use weft_os::Instant;
use weft_verbs::{Access, State, Status, Transition};
use weft_wire::fpdu::Framing;
use weft_wire::mpa::Rtr;
use weft_wire::terminate::{Cause, Terminate};

use super::connection::{Attachment, Open};
use super::handler::Handler;
use super::socket::Socket;
use crate::carrier::DetachReason;
use crate::qp::{EngineSlot, Qp};

/// Why a queue pair leaves its connection.
pub(super) enum Ending {
    /// It enters the error state.
    Fault(Fault),
    /// It is being reset or destroyed.
    Reset,
    /// The connection has ended, or never came about.
    Stopped(Option<Failure>),
}

impl<S: Socket> Handler<'_, S> {
    /// Hands the stream to the queue pair. `early` are the bytes that came behind the peer's startup frame.
    pub(super) fn start_rdmap(&mut self, agreement: Agreement, early: &[u8]) {
        self.socket.tolerate_silence(false);

        let Some(qp) = self.connection.qp().cloned() else { return };
        let now = self.socket.now();
        let mut locked = qp.lock();

        let mut terms = self.terms(&agreement);
        let (quiet_until, response_timer) = self.allow_for_siw(&mut terms.start);
        if self.connection.endpoint.is_by_qpn() {
            terms.ord = locked.depths.ord.clamp(1, terms.ord.max(1));
        } else {
            // As Linux's iWARP connection manager leaves it.
            locked.depths = agreement.depths;
            qp.pair.attributes.set_rights(Access::REMOTE);
            locked.transition(Transition::Connected);
        }

        let id = self.connection.id;
        locked.open(EngineSlot::new(id.engine(), id.index(), self.socket.segment_size() as u16));
        let mut queues = locked.queues.take().expect("a queue pair has one connection at a time");
        queues.meter = self.cx.meter.clone();
        let mut rdmap = Rdmap::new(terms, &mut queues);
        drop(locked);
        if !self.cx.fast_paths.small_messages {
            rdmap.disable_fast_path();
        }

        let open = Open {
            qp,
            queues,
            rdmap,
            quiet_until,
            response_timer,
            rnr_timer: None,
            disconnect_timer: Instant::NEVER,
            held_bytes: 0,
        };
        self.connection.attachment = Attachment::Open(Box::new(open));
        self.connection.has_work = true;

        if let Some(open) = self.connection.open() {
            let position = self.socket.received() - early.len() as u64;
            open.receive(&self.cx.keys, early, position, false, now);
        }

        if agreement.is_initiator {
            self.shared.last_connected = Some(id);
            self.follow_up.has_connected = true;
        } else if self.socket.reports_peer_death() {
            // A dead peer would be reported, so the ready-to-receive message needs no timeout.
            self.step(Input::PeerReady);
        }
    }

    /// Linux siw starts to watch its socket only after it has sent its reply, and overlooks an FPDU that has come by then
    /// until another follows. No startup frame or TCP option tells it from a card for certain. But the response to a
    /// ready-to-receive Read shows that a peer is reading, so only the other kinds of first FPDU must wait.
    ///
    /// Returns when the first FPDU may go, and when to stop waiting for that response.
    fn allow_for_siw(&self, start: &mut Start) -> (Instant, Instant) {
        let delay = self.cx.settings.first_fpdu_delay;
        let may_be_overlooked = !self.socket.is_weft() && !delay.is_zero();
        let is_reading_by = self.socket.now() + delay;

        match *start {
            Start::Initiator(Rtr::READ) if may_be_overlooked => {
                *start = Start::CautiousInitiator;
                (Instant(0), is_reading_by)
            }
            Start::Initiator(_) if may_be_overlooked => (is_reading_by, Instant::NEVER),
            _ => (Instant(0), Instant::NEVER),
        }
    }

    /// What RDMAP must know of MPA's agreement, and of the peer.
    fn terms(&self, agreement: &Agreement) -> Terms {
        // Only weft connects by number, though it may be on a link whose extensions are not ours.
        let has_rfc7306 = self.cx.settings.rfc7306 || self.connection.endpoint.is_by_qpn();
        let opcodes = match (self.socket.is_weft(), has_rfc7306) {
            (true, _) => Opcodes::Weft,
            (false, true) => Opcodes::Rfc7306,
            (false, false) => Opcodes::Rfc5040,
        };
        let start = if agreement.is_initiator { Start::Initiator } else { Start::Responder };

        Terms {
            outbound: Framing::new(agreement.crc, agreement.markers_out),
            inbound: Framing::new(agreement.crc, agreement.markers_in),
            ird: agreement.depths.ird,
            ord: agreement.depths.ord,
            start: start(agreement.rtr),
            opcodes,
        }
    }

    /// Takes the queue pair out at the device's wish, and closes the connection.
    pub(super) fn detach(&mut self, reason: DetachReason) {
        let ending = match reason {
            DetachReason::Reset => Ending::Reset,
            DetachReason::Flush | DetachReason::Abort => Ending::Fault(Fault::Closed),
            DetachReason::Terminate => Ending::Fault(Fault::Local),
            DetachReason::RetriesExceeded => Ending::Fault(Fault::Lost(Status::RetriesExceeded)),
            DetachReason::Fatal if self.connection.is_open() && !self.connection.endpoint.is_by_qpn() => {
                Ending::Fault(Fault::Violation(Terminate::new(Cause::LOCAL)))
            }
            // On InfiniBand the peer is not told.
            DetachReason::Fatal => Ending::Fault(Fault::Lost(Status::Flushed)),
        };
        self.take_qp_out(ending);

        let input = if reason == DetachReason::Abort { Input::Failed(Failure::Reset) } else { Input::Finished };
        self.step(input);
    }

    /// Fails the queue pair, and closes the connection.
    #[cold]
    pub(super) fn fail(&mut self, fault: Fault) {
        self.take_qp_out(Ending::Fault(fault));
        self.step(Input::Finished);
    }

    /// Takes the queue pair out of the connection. The endpoint is not told.
    pub(super) fn take_qp_out(&mut self, ending: Ending) {
        match std::mem::take(&mut self.connection.attachment) {
            Attachment::None => {}
            Attachment::Pending(qp) => detach_pending(&qp, ending, self.socket.now()),
            Attachment::Open(open) => {
                self.shared.held.replace(open.held_bytes, 0);
                self.follow_up.check_memory = true;
                self.detach_open(*open, ending);
            }
        }
    }

    fn detach_open(&mut self, Open { qp, queues, rdmap, .. }: Open, ending: Ending) {
        let now = self.socket.now();
        let is_by_qpn = self.connection.endpoint.is_by_qpn();
        let mut locked = qp.lock();
        locked.detach();
        let queues = locked.queues.insert(queues);
        queues.sends.fetch();

        // On InfiniBand a queue pair outlives its peer, and never hears of a request that fails at its sender.
        let fault = match ending {
            Ending::Reset => {
                rdmap.close(queues, &mut self.socket);
                return queues.reset();
            }
            Ending::Stopped(_) if is_by_qpn && qp.state() != State::SendQueueDrain => {
                let carried = match (rdmap.is_between_messages(queues), rdmap.has_carried_work()) {
                    (false, _) => Carried::UnfinishedWork,
                    (true, true) => Carried::Messages,
                    (true, false) => Carried::Nothing,
                };
                rdmap.close(queues, &mut self.socket);
                return locked.lose_peer(carried, now);
            }
            Ending::Stopped(Some(_)) => Fault::Lost(Status::RetriesExceeded),
            Ending::Stopped(None) if self.socket.is_closed_by_peer() && rdmap.is_inside_message(queues) => {
                Fault::Lost(Status::Flushed)
            }
            Ending::Stopped(None) => Fault::Closed,
            Ending::Fault(fault) => fault,
        };

        let sent = rdmap.fail(queues, &mut self.socket, &fault, is_by_qpn, now);
        self.connection.terminate = match fault {
            Fault::Terminated(terminate) => Some((terminate.cause, false)),
            _ => sent.map(|cause| (cause, true)),
        };

        if let Some((cause, is_ours)) = self.connection.terminate {
            let (_, remote) = self.socket.ends();
            self.shared.counters.count_terminate(cause, is_ours);
            tracing::warn!("{} {remote}: {cause}", if is_ours { "Terminate to" } else { "Terminate from" });
        }
    }
}

/// For a connection that never carried an FPDU.
fn detach_pending(qp: &Qp, ending: Ending, now: Instant) {
    let mut locked = qp.lock();
    locked.detach();
    let is_by_qpn = locked.peer().is_some();

    locked.with_queues(|queues| match ending {
        Ending::Reset => queues.reset(),
        // A queue pair that is connected by number tries again, and keeps its work.
        Ending::Stopped(_) if is_by_qpn => {}
        Ending::Stopped(Some(_)) => queues.fail_oldest(Status::RetriesExceeded, now),
        Ending::Fault(Fault::Lost(status)) => queues.fail_oldest(status, now),
        Ending::Stopped(None) | Ending::Fault(_) => queues.fail(None, now),
    });
}
