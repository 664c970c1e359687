//! What the device calls.

use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use weft_cm::{Endpoint, Failure, Listeners, Policy, Scope};
use weft_link::{OpenError, Sleep};
use weft_os::{Instant, lock};

use super::stack::Stack;
use crate::carrier::{Activity, Carrier, ConnectArgs, Cx, IwarpCarrier, Listener, Op};
use crate::error::{Error, Result, explain};
use crate::events::{ConnectionId, PortEvent};
use crate::qp::Qp;
use crate::stats::Totals;

/// Makes a carrier for each context.
pub(crate) fn open(contexts: Vec<Cx>) -> Result<Vec<Box<dyn Carrier>>, OpenError> {
    let ports = Arc::default();
    let mut carriers: Vec<Box<dyn Carrier>> = Vec::new();
    for cx in contexts {
        let stack = Stack::new(cx, Arc::clone(&ports)).map_err(|error| explain("cannot watch sockets", error))?;
        carriers.push(Box::new(stack));
    }
    Ok(carriers)
}

impl Carrier for Stack {
    fn cx(&mut self) -> &mut Cx {
        &mut self.cx
    }

    fn iwarp(&mut self) -> Option<&mut dyn IwarpCarrier> {
        Some(self)
    }

    fn turn(&mut self, now: Instant) -> Activity {
        self.set_time(now);
        let writes_before = self.counters.writes;
        let bytes_before = self.counters.bytes_out;

        self.send_delayed_acks();
        let has_received = self.gives_up_at.is_none() && self.receive();
        if self.timers.is_due(now) {
            self.run_timers();
        }
        self.transmit();

        if has_received || self.counters.bytes_out != bytes_before {
            Activity::Traffic
        } else if self.counters.writes != writes_before {
            Activity::Maintenance
        } else {
            Activity::Idle
        }
    }

    fn doorbell(&mut self, index: usize, now: Instant) -> bool {
        self.set_time(now);
        self.note_work(index);
        if !self.is_streaming(index) {
            self.transmit();
        }
        false
    }

    fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.event_fd())
    }

    fn arm(&mut self) -> Sleep {
        if !self.ready.is_empty() || !self.delayed_acks.is_empty() || !self.cx.doorbell.is_empty() {
            return Sleep::Not;
        }
        if self.gives_up_at.is_none() {
            self.poller.arm();
        }
        Sleep::UntilEvent
    }

    fn handle_event_fd(&mut self, _: Instant) {
        self.poller.silence();
    }

    fn deadline(&self) -> Instant {
        let has_housekeeping = self.iwarp.listeners.has_waiting() || !self.unpublished.is_empty();
        let others = [self.accept_timer, self.standby_timer].into_iter().chain(self.gives_up_at);
        others.fold(self.timers.deadline(has_housekeeping), Instant::min)
    }

    fn has_delayed_ack(&self) -> bool {
        !self.delayed_acks.is_empty()
    }

    #[inline]
    fn set_time(&mut self, now: Instant) {
        self.now = self.now.max(now);
    }

    fn flush(&mut self) {
        self.transmit();
    }

    fn claim_port(&mut self, port: u16) -> io::Result<()> {
        Ok(lock(&self.ports).claim(port)?)
    }

    fn release_port(&mut self, port: u16) {
        lock(&self.ports).release(port);
    }

    fn set_port_down(&mut self, is_down: bool) {
        self.gives_up_at = is_down.then(|| self.gives_up_at.unwrap_or(self.now + self.cx.settings.retry_timeout));
        self.indices().into_iter().for_each(|index| self.schedule(index));
        self.cx.report_port(if is_down { PortEvent::Down } else { PortEvent::Up });
    }

    fn close_all(&mut self) {
        self.unlisten_all();
        for index in self.indices() {
            self.with_iwarp(index, |iwarp| iwarp.release());
        }
    }

    fn reset_all(&mut self) {
        self.unlisten_all();
        for index in self.indices() {
            // The session may be what the panic has left half changed.
            let _ = catch_unwind(AssertUnwindSafe(|| self.fail(index, Failure::Reset)));
            self.sessions[index].iwarp.abandon();
        }
    }

    fn is_closing_any(&self) -> bool {
        self.sessions.iter().any(|(_, session)| session.iwarp.endpoint.is_closing())
    }

    fn totals(&mut self) -> Totals {
        Stack::totals(self)
    }
}

impl IwarpCarrier for Stack {
    fn listeners(&mut self) -> &mut Listeners<Listener, ConnectionId> {
        &mut self.iwarp.listeners
    }

    fn expect_listener(&mut self, scope: Scope, port: u16) {
        Stack::expect_listener(self, scope, port);
    }

    fn open_listener(&mut self, scope: Scope, port: u16, tos: u8) -> Result<()> {
        Ok(self.listen(scope, port, tos)?)
    }

    fn close_listener(&mut self, address: SocketAddr) {
        self.unlisten(address);
    }

    fn connect(&mut self, args: ConnectArgs, endpoint: Endpoint, qp: Arc<Qp>) -> Result<ConnectionId> {
        Stack::connect(self, args, endpoint, Some(qp))
    }

    /// The kernel answers a SYN for a process that is stopped, so only a request tells that from one that runs.
    fn probe(&mut self, args: ConnectArgs, policy: Policy) -> Result<ConnectionId> {
        Stack::connect(self, args, Endpoint::asking_probe(policy), None)
    }

    fn control(&mut self, id: ConnectionId, op: Op) -> Result<()> {
        self.find(id).ok_or(Error(libc::ECONNRESET))?;
        self.with_iwarp(id.index(), |iwarp| iwarp.control(op))?;
        self.update_unattached(id.index());
        self.report_queued_requests();
        Ok(())
    }
}

impl Drop for Stack {
    /// Gives the queue pairs their queues back.
    fn drop(&mut self) {
        self.sessions.iter_mut().for_each(|(_, session)| session.iwarp.abandon());
    }
}
