//! Connects that wait for the link's carrier. A NIC may negotiate for longer than `connect_timeout`.
//!
//! TCP goes on sending meanwhile, so nothing is lost if the carrier is reported late. Only its timeout is set aside.

use weft_cm::{Failure, Input};
use weft_os::Instant;
use weft_tcp::State;

use super::dial::Dial;
use super::stack::{CarrierState, Stack};

impl Stack {
    /// When a session's connect stops waiting for the carrier. `None` unless it is waiting.
    pub fn carrier_deadline(&self, index: usize) -> Option<Instant> {
        let Dial { started, .. } = self.sessions[index].dialling()?;
        let settings = &self.cx.settings;
        let limit = settings.carrier_timeout.max(settings.connect_timeout);
        (self.network.carrier != CarrierState::Present).then_some(*started + limit)
    }

    /// Follows TCP's timer in a session that waits for the carrier.
    pub fn await_carrier(&mut self, index: usize, deadline: Instant) {
        let has_timed_out = self.sessions[index].tcp.state() == State::Closed;
        if self.now() >= deadline {
            self.report_no_carrier();
            self.with_iwarp(index, |iwarp| iwarp.step(Input::Failed(Failure::NoCarrier)));
        } else if has_timed_out {
            self.restart_connect(index);
        }
    }

    /// Gives each connect that has waited for the carrier its whole timeout.
    pub fn handle_carrier(&mut self) {
        for id in self.sessions.ids() {
            if self.carrier_deadline(id.index()).is_some_and(|deadline| self.now() < deadline) {
                self.restart_connect(id.index());
            }
        }
        self.network.carrier = CarrierState::Present;
    }

    fn restart_connect(&mut self, index: usize) {
        self.forget_mapping(index);
        self.reconnect(index);
    }

    fn report_no_carrier(&mut self) {
        if self.network.carrier == CarrierState::Absent {
            self.network.carrier = CarrierState::Reported;
            tracing::error!(
                "cannot connect: {}; check the cable and the port at its other end, or raise --carrier-timeout",
                Failure::NoCarrier
            );
        }
    }
}
