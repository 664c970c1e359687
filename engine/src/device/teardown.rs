//! Work that was posted goes ahead of a call that would cut it off.
//!
//! A request may wait for its engine's next turn: to share a frame, or because another thread holds the engine. The verbs
//! promise nothing for a request that has not completed. But a NIC sends it long before a control call can reach it, and
//! programs count on that: `mckey` destroys its queue pair straight after ten unsignaled Sends.

use std::sync::atomic::Ordering;

use super::state::Device;
use crate::Qp;
use crate::carrier::Activity;

/// The most turns that one call takes for this. A turn sends a burst of frames for each of a few queue pairs.
const MOST_TURNS: usize = 64;

impl Device {
    /// Sends a queue pair's requests, as far as they can leave without waiting.
    pub(super) fn send_posted(&self, qp: &Qp) {
        if let Some(slot) = qp.doorbell.slot().filter(|_| qp.pair.has_sends()) {
            self.turn_while(slot.engine(), || qp.pair.has_sends());
        }
    }

    /// The same for all queue pairs.
    pub(super) fn send_all_posted(&self) {
        self.qps.all().iter().for_each(|qp| self.send_posted(qp));
    }

    /// Starts on the requests that no engine has seen yet, for a call that does not know which queue pair it affects.
    pub(super) fn answer_doorbells(&self) {
        for (index, core) in self.cores().iter().enumerate() {
            if !core.doorbell.is_empty() {
                self.turn_while(index, || !core.doorbell.is_empty());
            }
        }
    }

    /// Stops early at the first idle turn, so it waits for no peer.
    fn turn_while(&self, index: usize, has_work: impl Fn() -> bool) {
        if self.has_failed.load(Ordering::SeqCst) {
            return;
        }

        let _ = self.with_carrier(index, |carrier| {
            for _ in 0..MOST_TURNS {
                if !has_work() || carrier.turn(self.now()) == Activity::Idle {
                    break;
                }
            }
        });
    }
}
