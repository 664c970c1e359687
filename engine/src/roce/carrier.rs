//! What the device calls.

use std::io;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use weft_cm::ib::IdPrefix;
use weft_link::Sleep;
use weft_os::Instant;
use weft_verbs::Qpn;

use super::fabric::Fabric;
use super::stack::Stack;
use crate::carrier::{Activity, Carrier, Cx, GroupUse, RoceCarrier};
use crate::error::Result;
use crate::ib_cm::IbCm;
use crate::qp::{Change, Qp};
use crate::stats::Totals;

/// How a stack takes what its fabric's link brings.
pub(super) trait Input<F: Fabric> {
    /// Delivers a burst of packets. Returns whether any came.
    fn receive(&mut self, link: &mut F::Link) -> bool;

    /// The link's part of housekeeping.
    fn attend_to_link(&mut self, link: &mut F::Link);

    /// Loses every packet in both directions, or undoes that. Housekeeping follows.
    fn set_port_down(&mut self, link: &mut Box<F::Link>, is_down: bool);
}

/// One engine's link, and the queue pairs on it.
pub(super) struct Roce<F: Fabric> {
    link: Box<F::Link>,
    stack: Stack<F>,
    /// How many packets had been sent when it last received.
    sent_at_last_receive: u64,
}

impl<F: Fabric> Roce<F>
where
    Stack<F>: Input<F>,
{
    pub fn boxed(link: Box<F::Link>, stack: Stack<F>) -> Box<dyn Carrier> {
        Box::new(Self { link, stack, sent_at_last_receive: 0 })
    }

    #[cold]
    fn run_timers(&mut self) {
        self.stack.run_timers(&self.link);
        if self.stack.timers.is_housekeeping_due(self.stack.now()) {
            self.do_housekeeping();
        }
        self.stack.timers.find_next();
    }

    fn do_housekeeping(&mut self) {
        let Self { link, stack, .. } = self;
        stack.timers.restart_housekeeping(stack.now());

        stack.attend_to_link(link);
        stack.run_cm_timers(link);
        stack.publish(link);
    }
}

impl<F: Fabric> Carrier for Roce<F>
where
    Stack<F>: Input<F>,
{
    fn cx(&mut self) -> &mut Cx {
        &mut self.stack.cx
    }

    fn roce(&mut self) -> Option<&mut dyn RoceCarrier> {
        Some(self)
    }

    fn turn(&mut self, now: Instant) -> Activity {
        self.set_time(now);
        let packets_before = self.stack.fabric.packets_out();
        let bytes_before = self.stack.counters.bytes_out;
        self.sent_at_last_receive = packets_before;

        self.stack.expedite_delayed_acks();
        let has_received = self.stack.receive(&mut self.link);
        if self.stack.qp1.has_input {
            self.stack.serve_cm(&mut self.link);
        }

        // After the packets, which may hold the ACK that a timer waits for.
        if self.stack.timers.is_due(now) {
            self.run_timers();
        }

        let Self { link, stack, .. } = self;
        if stack.has_output() || !stack.cx.doorbell.is_empty() {
            stack.transmit(link);
        }

        if has_received || stack.counters.bytes_out != bytes_before {
            Activity::Traffic
        } else if stack.fabric.packets_out() != packets_before {
            Activity::Maintenance
        } else {
            Activity::Idle
        }
    }

    fn doorbell(&mut self, index: usize, now: Instant) -> bool {
        self.set_time(now);
        self.stack.transmit_posted(index, &mut self.link);

        let is_turn_due = self.stack.fabric.packets_out() - self.sent_at_last_receive >= F::PACKETS_BETWEEN_TURNS;
        if is_turn_due {
            self.turn(now);
        }
        is_turn_due
    }

    fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        F::event_fd(&self.link)
    }

    fn arm(&mut self) -> Sleep {
        match F::arm_event_fd(&mut self.link) {
            Sleep::Not => {
                self.do_housekeeping();
                Sleep::Not
            }
            // After a turn, output waits for room on the link, which nothing announces.
            _ if self.stack.has_output() => Sleep::Briefly,
            sleep => sleep,
        }
    }

    fn handle_event_fd(&mut self, now: Instant) {
        self.set_time(now);
        F::handle_event_fd(&mut self.link);
        self.do_housekeeping();
    }

    fn deadline(&self) -> Instant {
        let has_work = self.has_delayed_ack() || !self.stack.cx.doorbell.is_empty();
        if has_work { self.stack.now() } else { self.stack.deadline() }
    }

    fn has_delayed_ack(&self) -> bool {
        !self.stack.delayed_acks.is_empty()
    }

    #[inline]
    fn set_time(&mut self, now: Instant) {
        self.stack.fabric.set_time(self.stack.now().max(now));
    }

    fn flush(&mut self) {
        self.stack.transmit(&mut self.link);
    }

    fn claim_port(&mut self, port: u16) -> io::Result<()> {
        F::claim_port(port, &mut self.link)
    }

    fn release_port(&mut self, port: u16) {
        F::release_port(port, &mut self.link);
    }

    fn close_all(&mut self) {
        self.stack.group_uses.leave_all(&mut self.stack.fabric, &mut self.link);
        for index in self.stack.qps.indices() {
            self.stack.remove_qp(index, &mut self.link);
        }
        self.with_cm(&mut |cm, now| cm.release_all(now));
    }

    fn reset_all(&mut self) {
        self.stack.abandon_all();
    }

    fn set_port_down(&mut self, is_down: bool) {
        self.stack.set_port_down(&mut self.link, is_down);
        self.do_housekeeping();
    }

    fn is_closing_any(&self) -> bool {
        let now = self.stack.now();
        let is_disconnecting = self.stack.qp1.cm.as_ref().is_some_and(|cm| cm.is_closing_any(now));
        is_disconnecting || self.stack.fabric.has_unsent()
    }

    fn totals(&mut self) -> Totals {
        self.stack.totals(&mut self.link)
    }
}

impl<F: Fabric> RoceCarrier for Roce<F> {
    fn start_cm(&mut self, id_prefix: IdPrefix) {
        self.stack.start_cm(id_prefix);
    }

    fn with_cm(&mut self, call: &mut dyn FnMut(&mut IbCm, Instant)) {
        let now = self.stack.now();
        let Some(cm) = &mut self.stack.qp1.cm else { return };
        cm.active_at = now;
        call(cm, now);
        self.stack.serve_cm(&mut self.link);
    }

    fn add_qp(&mut self, qp: Arc<Qp>) {
        self.stack.add_qp(qp);
    }

    fn remove_qp(&mut self, qpn: Qpn) -> Vec<IpAddr> {
        let Ok(index) = self.stack.index_of(qpn) else { return Vec::new() };
        let groups = self.stack.groups.of(index).collect();
        self.stack.remove_qp(index, &mut self.link);
        groups
    }

    fn modify_qp(&mut self, qpn: Qpn, change: &Change) -> Result<()> {
        let index = self.stack.index_of(qpn)?;
        self.stack.modify_qp(index, change, &mut self.link)
    }

    fn fail_qp(&mut self, qpn: Qpn) -> Result<()> {
        let index = self.stack.index_of(qpn)?;
        self.stack.with_qp(index, |qp, cx| qp.fail_fatally(cx.now));
        self.stack.schedule(index);
        Ok(())
    }

    fn statistics(&mut self, qpn: Qpn) -> Result<weft_roce::Statistics> {
        let index = self.stack.index_of(qpn)?;
        Ok(self.stack.qps[index].qp.statistics())
    }

    fn attach(&mut self, qpn: Qpn, group: IpAddr) -> Result<bool> {
        let index = self.stack.index_of(qpn)?;
        self.stack.attach(index, group)
    }

    fn detach(&mut self, qpn: Qpn, group: IpAddr) -> Result<()> {
        let index = self.stack.index_of(qpn)?;
        self.stack.detach(index, group)
    }

    fn add_group_use(&mut self, group: IpAddr, kind: GroupUse) -> Result<()> {
        self.stack.group_uses.add(group, kind, &mut self.stack.fabric, &mut self.link)
    }

    fn remove_group_use(&mut self, group: IpAddr, kind: GroupUse) -> Result<()> {
        self.stack.group_uses.remove(group, kind, &mut self.stack.fabric, &mut self.link)
    }
}

impl<F: Fabric> Drop for Roce<F> {
    /// Gives the queue pairs their queues back, and the link its buffers.
    fn drop(&mut self) {
        self.stack.abandon_all();
        self.stack.fabric.close(&mut self.link);
    }
}
