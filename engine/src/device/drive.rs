//! How the program's own threads turn the engines: while they post, and while they poll.

use std::sync::atomic::Ordering;

use weft_os::Instant;
use weft_verbs::{CompletionQueue, Cqe};

use super::core::Engine;
use super::state::{Device, Drive};
use crate::carrier::{Activity, Carrier, IwarpCarrier, RoceCarrier};
use crate::{Error, Result};

/// After this many empty polls of one queue, a caller starts to offer its CPU to others.
const POLLS_BEFORE_YIELDING: u32 = 1024;
/// Enough turns to empty a full ring.
const TURNS_TO_CATCH_UP: usize = 16;

impl Device {
    /// Runs a control call on an engine's carrier, and sends what comes of it. Fails with `ENETDOWN` if there is none.
    pub(super) fn with_carrier<R>(&self, index: usize, call: impl FnOnce(&mut dyn Carrier) -> R) -> Result<R> {
        let core = &self.cores()[index];
        let mut engine = core.lock();
        let carrier = engine.carrier().ok_or(Error(libc::ENETDOWN))?;

        carrier.set_time(self.now());
        let result = call(carrier);
        carrier.flush();
        drop(engine);

        // A sleeping thread no longer knows the engine's deadline.
        core.wake_if_asleep();
        Ok(result)
    }

    /// [`Self::with_carrier`] for a call that only iWARP has. Fails with `EOPNOTSUPP` on another transport.
    pub(super) fn with_iwarp<R>(&self, index: usize, call: impl FnOnce(&mut dyn IwarpCarrier) -> R) -> Result<R> {
        self.with_carrier(index, |carrier| carrier.iwarp().map(call))?.ok_or(Error(libc::EOPNOTSUPP))
    }

    /// The same for RoCE.
    pub(super) fn with_roce<R>(&self, index: usize, call: impl FnOnce(&mut dyn RoceCarrier) -> R) -> Result<R> {
        self.with_carrier(index, |carrier| carrier.roce().map(call))?.ok_or(Error(libc::EOPNOTSUPP))
    }

    /// [`Self::each_carrier`] for a call that only iWARP has. It does nothing on another transport.
    pub(super) fn each_iwarp(&self, mut call: impl FnMut(&mut dyn IwarpCarrier)) {
        self.each_carrier(|carrier| carrier.iwarp().into_iter().for_each(&mut call));
    }

    /// Runs a control call that sends nothing on every engine's carrier.
    pub(super) fn each_carrier(&self, mut call: impl FnMut(&mut dyn Carrier)) {
        for core in self.cores() {
            if let Some(carrier) = core.lock().carrier() {
                carrier.set_time(self.now());
                call(carrier);
            }
        }
    }

    /// Takes one turn of an engine and does the deferred work. Returns whether any frame came or went.
    pub fn turn(&self, index: usize) -> bool {
        let core = &self.cores()[index];
        let (activity, now) = self.turn_locked(&mut core.lock());
        self.try_deferred_work(now);
        core.wake_if_asleep();
        activity != Activity::Idle
    }

    /// Returns what happened, and the time.
    #[inline(always)]
    pub(super) fn turn_locked(&self, engine: &mut Engine) -> (Activity, Instant) {
        let now = engine.time.now(&self.clock);
        let activity = engine.carrier().map_or(Activity::Idle, |carrier| carrier.turn(now));
        (activity, now)
    }

    /// When [`Self::turn`] is next due on some engine, if no frame comes.
    pub fn deadline(&self) -> Instant {
        let deadlines = self.cores().iter().filter_map(|core| Some(core.lock().carrier()?.deadline()));
        deadlines.fold(self.deferred.due(), Instant::min)
    }

    /// Hands up to `most` completions to `each`. If there are none, the caller first drives the engine.
    #[inline]
    pub fn poll(&self, cq: &CompletionQueue, most: usize, each: impl FnMut(Cqe)) -> usize {
        // Yielding comes first, so that an empty result is fresh. libfabric looks for a disconnection after one, and on
        // finding it discards the completions that have come meanwhile.
        let idle = cq.idle_polls.load(Ordering::Relaxed);
        if idle >= POLLS_BEFORE_YIELDING && idle.is_multiple_of(32) && self.drive != Drive::Manual && cq.is_empty() {
            std::thread::yield_now();
        }

        let worked = cq.is_empty() && self.progress();
        let count = cq.poll(most, each);
        if count > 0 {
            weft_os::sanitizer::note_delivery();
        }

        let idle = match (count, worked) {
            (1.., _) => 0,
            (0, true) => 1,
            (0, false) => idle.wrapping_add(1).max(1),
        };
        cq.idle_polls.store(idle, Ordering::Relaxed);
        count
    }

    /// Lends the caller's thread to the engine for a turn. Returns whether any frame came or went.
    #[inline(always)]
    pub fn progress(&self) -> bool {
        let ([core], Drive::Callers) = (self.cores(), self.drive) else { return false };
        let Some(mut engine) = core.lock_to_poll() else { return false };

        core.count_caller_turn(&engine);
        let (activity, now) = self.turn_locked(&mut engine);
        core.end_call(engine);
        let worked = activity != Activity::Idle;

        if worked && now >= self.deferred.due() {
            core.wake();
        } else {
            core.wake_if_asleep();
        }
        worked
    }

    /// Whether a peer can wake a program that waits on a completion channel, which then does the receiving itself.
    pub fn wakes_programs(&self) -> bool {
        self.drive == Drive::Callers && self.carrier_kind.wakes_programs(&self.settings)
    }

    /// Says that the caller may now sleep until a completion queue raises its event.
    pub fn expect_sleep(&self) {
        let ([core], true) = (self.cores(), self.wakes_programs()) else { return self.hand_off() };
        let Some(mut engine) = core.lock_to_post() else { return self.hand_off() };

        // What has come since the queue's last event has woken nobody.
        self.turn_locked(&mut engine);
        core.count_caller_turn(&engine);
        core.expect_sleep(&engine);
        core.end_call(engine);
        core.wake_if_asleep();
    }

    /// Receives what has come, for a program that a peer may have woken. Unlike a poll, it waits for the engine.
    pub fn catch_up(&self) {
        let [core] = self.cores() else { return };
        let mut engine = core.lock();
        for _ in 0..TURNS_TO_CATCH_UP {
            let (activity, _) = self.turn_locked(&mut engine);
            if activity != Activity::Traffic {
                break;
            }
        }

        core.count_caller_turn(&engine);
        core.expect_sleep(&engine);
        core.end_call(engine);
        core.wake_if_asleep();
    }

    /// Says that the caller has read a completion event, and whether it is in an event loop that has more to read.
    pub fn note_event_read(&self, has_more: bool) {
        let [core] = self.cores() else { return };
        let mut engine = core.lock();

        if engine.event_loop.note_event_read(weft_os::current_thread(), has_more) {
            core.expect_sleep(&engine);
            core.end_call(engine);
            core.wake_if_asleep();
        }
    }

    /// Says that the caller is about to block, so that the progress thread takes over at once.
    pub fn hand_off(&self) {
        if let [core] = self.cores() {
            core.hand_off();
        }
    }
}
