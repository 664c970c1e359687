//! The carrier of Ethernet frames: iWARP on our own TCP, over a [`Link`].
//!
//! A turn takes one burst of frames through `receive`, runs the `timers`, and then lets `transmit` serve every session
//! that something has happened to. `listen` and `connect` set sessions up, with `dialling` and `mapper_messages`
//! for a listener that has moved. `steady` is the short way for one small message.
//!
//! All that lies above TCP is in [`crate::iwarp`].

mod backpressure;
mod connect;
mod dial;
mod dialling;
mod kind;
pub(crate) mod links;
mod listen;
mod mapper_messages;
mod no_carrier;
mod port_mapper;
mod publish;
mod receive;
mod ring_queue;
mod scheduler;
mod session;
mod socket;
mod stack;
mod statistics;
mod steady;
mod timers;
mod transmit;

use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

pub(crate) use kind::Kind;
pub use links::{interface_of, open_port};
use port_mapper::PortMapper;
use stack::{CarrierState, Stack};
use weft_cm::port_mapper::Peers;
use weft_cm::{Endpoint, Failure, Input, Listeners, Policy};
use weft_link::steering::Port;
use weft_link::{BURST, Link, OpenError, Sleep};
use weft_os::Instant;

use crate::carrier::{Activity, Carrier, Carriers, ConnectArgs, Cx, IwarpCarrier, Listener, Network, Op};
use crate::deferred::Lease;
use crate::error::{Error, Result};
use crate::events::ConnectionId;
use crate::qp::Qp;
use crate::stats::Totals;
use crate::transport::Transport;

/// A turn receives no further burst once it has taken this many frames, or this many bytes of data.
const MOST_FRAMES_IN_TURN: usize = 4 * BURST;
const MOST_BYTES_IN_TURN: u64 = 96 << 10;

/// Spreads a port over as many engines as there are contexts. It is taken to have its carrier until it says otherwise.
pub(crate) fn open(port: Port, contexts: Vec<Cx>) -> std::result::Result<Carriers, OpenError> {
    open_with(port, contexts, CarrierState::Present)
}

fn open_with(port: Port, contexts: Vec<Cx>, carrier: CarrierState) -> std::result::Result<Carriers, OpenError> {
    if let Some(version) = Transport::of(&contexts[0].settings).kind.roce_version() {
        return crate::roce::ethernet::open(port, contexts, version, carrier == CarrierState::Absent);
    }

    let medium = port.links[0].medium();
    let engines = contexts.len();
    let (queues, rss) = port.spread(engines);
    let info = queues[0].info();
    let interface = interface_of(info, &contexts[0].settings);
    let network = Network { rss, mtu: interface.mtu, interface: Some(interface) };

    let peers = Peers::default();

    let mut carriers: Vec<Box<dyn Carrier>> = Vec::new();
    for (queue, cx) in queues.into_iter().zip(contexts) {
        let mut link = links::with_capture(links::with_loopback(queue), &cx.settings)?;
        let port_mapper = PortMapper::new(&cx, peers.clone(), network.rss.clone(), engines);
        let mut stack = Stack::new(cx, link.as_mut(), port_mapper);
        stack.scheduler.medium = medium;
        stack.network.carrier = carrier;
        carriers.push(Box::new(Frames { link, stack, sent_at_last_receive: 0 }));
    }
    Ok((carriers, network))
}

/// One engine's link, and the protocols on it. They are apart because the stack reads the link's frames in place.
struct Frames {
    link: Box<dyn Link>,
    stack: Stack,
    /// How many bytes had been sent when it last received.
    sent_at_last_receive: u64,
}

impl Frames {
    /// Whether a turn's worth of bytes has been sent since it last received. Without a whole turn then, a program that
    /// only posts would keep ever more frames waiting for acknowledgements that have come.
    #[inline(always)]
    fn is_turn_due(&self) -> bool {
        self.stack.tcp.counters.bytes_out - self.sent_at_last_receive >= scheduler::TURN
    }

    /// Sends what is queued. Returns whether it took a whole turn.
    #[inline(never)]
    fn transmit_or_turn(&mut self) -> bool {
        let is_turn_due = self.is_turn_due();
        if is_turn_due {
            self.turn(self.stack.now());
        } else {
            self.stack.transmit(self.link.as_mut());
        }
        is_turn_due
    }

    /// Takes one burst, or a few if they are only acknowledgements or end inside a message. Returns the number of frames.
    #[inline]
    fn receive(&mut self) -> usize {
        let bytes_before = self.stack.tcp.counters.bytes_in;
        self.sent_at_last_receive = self.stack.tcp.counters.bytes_out;

        let mut received = 0;
        loop {
            let frames = self.link.receive();
            received += frames.len();
            self.stack.receive(frames);

            let is_link_drained = frames.len() < BURST / 4;
            let bytes = self.stack.tcp.counters.bytes_in - bytes_before;
            let has_had_enough = received >= MOST_FRAMES_IN_TURN || bytes >= MOST_BYTES_IN_TURN;
            if is_link_drained || has_had_enough || bytes > 0 && !self.stack.is_inside_inbound_message() {
                return received;
            }
        }
    }
}

impl Carrier for Frames {
    fn cx(&mut self) -> &mut Cx {
        &mut self.stack.cx
    }

    fn iwarp(&mut self) -> Option<&mut dyn IwarpCarrier> {
        Some(self)
    }

    fn turn(&mut self, now: Instant) -> Activity {
        self.set_time(now);
        let segments_before = self.stack.tcp.counters.segments_out;
        let bytes_before = self.stack.tcp.counters.bytes_out;

        self.stack.expedite_delayed_acks();
        let received = self.receive();
        if let Some(index) = self.stack.scheduler.take_held_ack(now) {
            self.stack.schedule(index);
        }
        // After the frames, which may hold the acknowledgement that a timer waits for.
        if self.stack.timers.is_due(now) {
            self.stack.run_timers(self.link.as_mut());
        }
        if self.stack.has_output() || !self.stack.cx.doorbell.is_empty() {
            self.stack.transmit(self.link.as_mut());
        }

        let counters = &self.stack.tcp.counters;
        if received > 0 || counters.bytes_out != bytes_before {
            Activity::Traffic
        } else if counters.segments_out != segments_before {
            Activity::Maintenance
        } else {
            Activity::Idle
        }
    }

    fn doorbell(&mut self, index: usize, now: Instant) -> bool {
        self.set_time(now);
        if !self.is_turn_due() && self.stack.send_at_once(index, self.link.as_mut()) {
            return false;
        }

        self.stack.note_work(index);
        self.transmit_or_turn()
    }

    fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        self.link.event_fd()
    }

    fn arm(&mut self) -> Sleep {
        match self.link.arm_event_fd() {
            Sleep::Not => {
                self.stack.do_housekeeping(self.link.as_mut());
                Sleep::Not
            }
            // After a turn, output waits for the link to take frames or give buffers, which nothing announces.
            _ if self.stack.has_output() => Sleep::Briefly,
            sleep => sleep,
        }
    }

    fn handle_event_fd(&mut self, now: Instant) {
        self.set_time(now);
        self.link.handle_event_fd();
        self.stack.do_housekeeping(self.link.as_mut());
    }

    fn deadline(&self) -> Instant {
        let stack = &self.stack;
        if self.has_delayed_ack() || !stack.cx.doorbell.is_empty() {
            return stack.now();
        }

        let has_housekeeping = stack.iwarp.listeners.has_waiting() || stack.statistics.has_unpublished();
        // The port mapper's timers run with the housekeeping.
        let port_mapper = stack.port_mapper.deadline().max(stack.timers.deadline(true));
        stack.timers.deadline(has_housekeeping).min(port_mapper).min(stack.scheduler.held_ack_deadline())
    }

    fn has_delayed_ack(&self) -> bool {
        !self.stack.scheduler.delayed_acks.is_empty()
    }

    #[inline]
    fn set_time(&mut self, now: Instant) {
        self.stack.tcp.net.now = self.stack.now().max(now);
    }

    #[inline]
    fn flush(&mut self) {
        self.transmit_or_turn();
    }

    fn claim_port(&mut self, port: u16) -> io::Result<()> {
        self.link.claim_port(port)
    }

    fn release_port(&mut self, port: u16) {
        self.link.release_port(port);
    }

    fn close_all(&mut self) {
        self.stack.iwarp.listeners = Default::default();
        for id in self.stack.sessions.ids() {
            self.stack.with_iwarp(id.index(), |iwarp| iwarp.release());
        }
    }

    fn reset_all(&mut self) {
        let stack = &mut self.stack;
        stack.iwarp.listeners = Default::default();
        for id in stack.sessions.ids() {
            // The session may be what the panic has left half changed.
            let fail = || stack.with_iwarp(id.index(), |iwarp| iwarp.step(Input::Failed(Failure::Reset)));
            let _ = catch_unwind(AssertUnwindSafe(fail));
            stack.sessions[id.index()].iwarp.abandon();
        }
        for id in stack.sessions.ids() {
            stack.sessions[id.index()].tcp.abort(&mut stack.tcp);
            stack.tcp.net.outbox.flush(self.link.as_mut());
        }
    }

    fn set_port_down(&mut self, is_down: bool) {
        weft_link::set_unplugged(&mut self.link, is_down, self.stack.network.carrier == CarrierState::Present);
        self.stack.do_housekeeping(self.link.as_mut());
    }

    fn is_closing_any(&self) -> bool {
        self.stack.sessions.iter().any(|session| session.iwarp.endpoint.is_closing())
    }

    fn totals(&mut self) -> Totals {
        self.stack.totals(self.link.as_mut())
    }
}

impl IwarpCarrier for Frames {
    fn listeners(&mut self) -> &mut Listeners<Listener, ConnectionId> {
        &mut self.stack.iwarp.listeners
    }

    fn connect(&mut self, args: ConnectArgs, endpoint: Endpoint, qp: Arc<Qp>) -> Result<ConnectionId> {
        self.stack.connect(args, endpoint, Some(qp))
    }

    fn probe(&mut self, args: ConnectArgs, policy: Policy) -> Result<ConnectionId> {
        self.stack.connect(args, Endpoint::probe(policy), None)
    }

    fn rebind(&mut self, id: ConnectionId, remote: SocketAddr, lease: Option<Arc<Lease>>) {
        self.stack.rebind(id, remote, lease);
    }

    fn control(&mut self, id: ConnectionId, op: Op) -> Result<()> {
        let index = self.stack.sessions.find(id).ok_or(Error(libc::ECONNRESET))?;
        self.stack.with_iwarp(index, |iwarp| iwarp.control(op))?;
        self.stack.report_queued_requests();
        Ok(())
    }
}

impl Drop for Frames {
    /// Gives the link its buffers back, and the queue pairs their queues.
    fn drop(&mut self) {
        let stack = &mut self.stack;
        for session in stack.sessions.iter_mut() {
            session.iwarp.abandon();
            session.tcp.abort(&mut stack.tcp);
        }
        stack.tcp.net.outbox.close(self.link.as_mut());
    }
}
