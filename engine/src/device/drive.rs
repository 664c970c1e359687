//! Who turns the engines: the program's own threads with one that covers for them, or one pinned thread each.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::time::Duration;

use crossbeam::queue::ArrayQueue;
use crossbeam::utils::CachePadded;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use weft_link::shm::PrivateFd;
use weft_link::{Instant, OpenError};
use weft_rdmap::{Completion, CompletionQueue};

use super::{Device, Running};
use crate::engine::Engine;
use crate::qp::QpInner;
use crate::{ConnectionId, Result, Settings};

/// How often the covering thread looks whether callers still come by. It looks less often the longer they do.
const FIRST_NAP: Duration = Duration::from_micros(50);
const LAST_NAP: Duration = Duration::from_millis(1);
/// For so long after a caller's turn, its thread is taken to want the core.
const RECENT: Duration = Duration::from_millis(5);
/// How long the covering thread polls on after traffic.
const SPIN: Duration = Duration::from_micros(200);
/// Its sleeps on a link without a doorbell, which grow with the silence.
const SHORTEST_SLEEP: Duration = Duration::from_micros(10);
const LONGEST_SLEEP: Duration = Duration::from_millis(4);
const DOORBELL_SLEEP: Duration = Duration::from_millis(250);
/// How often an idle thread looks whether the program still has any of its own.
const LONELY: Duration = Duration::from_millis(500);
/// After this many empty polls a caller starts to offer its core to others.
const PATIENT_POLLS: u32 = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Drive {
    Callers,
    Pinned,
    /// By [`Device::turn`].
    Manual,
}

/// What the covering thread is doing.
const AWAKE: u8 = 0;
const NAPPING: u8 = 1;
const ASLEEP: u8 = 2;

/// An engine, and the ways to reach it.
pub(super) struct Core {
    engine: CachePadded<Mutex<Engine>>,
    bell: Arc<ArrayQueue<usize>>,
    /// How many threads wait for the lock. A thread that only polls stands back for them.
    wanted: AtomicU32,
    /// How many turns callers have taken.
    turns: AtomicU32,
    rest: AtomicU8,
    /// A caller is about to block.
    relieved: AtomicBool,
    kick: Option<PrivateFd>,
    doorbell: Option<RawFd>,
}

impl Core {
    pub fn new(engine: Engine, drive: Drive) -> Result<Self> {
        let kick = (drive == Drive::Callers)
            .then(|| rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK));
        let (wanted, turns, rest, relieved) = Default::default();
        let (bell, doorbell) = (engine.stack.bell.clone(), engine.link.doorbell().map(|fd| fd.as_raw_fd()));
        let (engine, kick) = (CachePadded::new(Mutex::new(engine)), kick.transpose()?.map(PrivateFd::from));
        Ok(Self { engine, bell, wanted, turns, rest, relieved, kick, doorbell })
    }

    #[inline]
    fn try_lock(&self) -> Option<MutexGuard<'_, Engine>> {
        match self.engine.try_lock() {
            Ok(engine) => Some(engine),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, Engine> {
        self.try_lock().unwrap_or_else(|| {
            self.wanted.fetch_add(1, Ordering::Relaxed);
            let engine = crate::lock(&self.engine);
            self.wanted.fetch_sub(1, Ordering::Relaxed);
            engine
        })
    }

    /// For a thread that would take the lock again and again. If it is held, its holder may need this core.
    #[inline]
    fn lock_politely(&self) -> Option<MutexGuard<'_, Engine>> {
        let engine = (self.wanted.load(Ordering::Relaxed) == 0).then(|| self.try_lock()).flatten();
        if engine.is_none() {
            std::thread::yield_now();
        }
        engine
    }

    /// Called after changing the engine, whose deadline a sleeping thread no longer knows.
    #[inline]
    pub fn rouse(&self) {
        if self.rest.load(Ordering::SeqCst) == ASLEEP {
            self.kick();
        }
    }

    #[cold]
    pub fn kick(&self) {
        if let Some(kick) = self.kick.as_ref().filter(|_| self.rest.swap(AWAKE, Ordering::SeqCst) != AWAKE) {
            let _ = rustix::io::write(kick, &1u64.to_ne_bytes());
        }
    }

    /// Waits for a kick or the link's doorbell, and answers them.
    fn wait(&self, limit: Duration, now: impl Fn() -> Instant) {
        // SAFETY: the link keeps the descriptor open for its whole life, and `self` keeps the link.
        let doorbell = self.doorbell.map(|fd| unsafe { BorrowedFd::borrow_raw(fd) });
        let watched = [doorbell, self.kick.as_ref().map(AsFd::as_fd)];
        let Some(any) = watched[0].or(watched[1]) else { return };
        let mut fds = watched
            .map(|fd| PollFd::from_borrowed_fd(fd.unwrap_or(any), fd.map_or(PollFlags::empty(), |_| PollFlags::IN)));
        let _ = rustix::event::poll(&mut fds, Timespec::try_from(limit).ok().as_ref());
        self.rest.store(AWAKE, Ordering::SeqCst);
        if let Some(kick) = self.kick.as_ref().filter(|_| !fds[1].revents().is_empty()) {
            let _ = rustix::io::read(kick, &mut [0; 8]);
        }
        if !fds[0].revents().is_empty() {
            let mut engine = self.lock();
            engine.set_time(now());
            engine.link.answer_doorbell();
            engine.do_chores();
        }
    }
}

impl Device {
    /// Runs `change` on an engine, and sends what comes of it.
    #[inline]
    pub(super) fn with_engine<R>(&self, index: usize, change: impl FnOnce(&mut Engine) -> R) -> R {
        let core = &self.cores()[index];
        let mut engine = core.lock();
        let now = engine.time.of(&self.clock);
        engine.set_time(now);
        let result = change(&mut engine);
        // A program that only posts would keep ever more frames waiting for acknowledgements that have come.
        if engine.should_listen() {
            engine.turn(now);
        } else {
            engine.transmit();
        }
        drop(engine);
        core.rouse();
        result
    }

    /// Has a queue pair's engine look at it: now, or at its next turn if that will do.
    #[inline]
    pub(super) fn ring(&self, mut qp: MutexGuard<QpInner>, home: ConnectionId, may_wait: bool) {
        let core = &self.cores()[home.engine];
        if may_wait || self.drive == Drive::Pinned {
            qp.has_rung = qp.has_rung || core.bell.push(home.index).is_ok();
            if qp.has_rung {
                drop(qp);
                return core.rouse();
            }
        }
        drop(qp);
        self.with_engine(home.engine, |engine| engine.stack.ring(home.index));
    }

    /// Takes one turn of an engine, and returns whether any frame came or went.
    pub fn turn(&self, index: usize) -> bool {
        let core = &self.cores()[index];
        let worked = self.turn_locked(core.lock());
        core.rouse();
        worked
    }

    #[inline]
    fn turn_locked(&self, mut engine: MutexGuard<Engine>) -> bool {
        let now = engine.time.of(&self.clock);
        let worked = engine.turn(now);
        drop(engine);
        if now >= self.errands.due() {
            self.try_errands();
        }
        worked
    }

    /// When [`Self::turn`] is next due on some engine, if no frame comes.
    pub fn deadline(&self) -> Instant {
        self.cores().iter().map(|core| core.lock().deadline()).fold(self.errands.due(), Instant::min)
    }

    /// Hands up to `most` completions to `each`. If there are none, the caller first drives the engine.
    #[inline]
    pub fn poll(&self, cq: &CompletionQueue, most: usize, each: impl FnMut(Completion)) -> usize {
        let worked = cq.is_empty() && self.help();
        let count = cq.poll(most, each);
        let idle = if worked || count > 0 { 0 } else { self.idle_polls.load(Ordering::Relaxed).wrapping_add(1) };
        self.idle_polls.store(idle, Ordering::Relaxed);
        if idle >= PATIENT_POLLS && idle.is_multiple_of(32) && self.drive != Drive::Manual {
            std::thread::yield_now();
        }
        count
    }

    /// Lends the caller's thread to the engine for a turn. Returns whether any frame came or went.
    #[inline]
    pub fn help(&self) -> bool {
        let ([core], Drive::Callers) = (self.cores(), self.drive) else { return false };
        let Some(engine) = core.lock_politely() else { return false };
        core.turns.store(core.turns.load(Ordering::Relaxed).wrapping_add(1), Ordering::Relaxed);
        let worked = self.turn_locked(engine);
        core.rouse();
        worked
    }

    /// Says that the caller is about to block, so that the covering thread takes over at once.
    pub fn stand_down(&self) {
        if let [core] = self.cores() {
            core.relieved.store(true, Ordering::SeqCst);
            if core.rest.load(Ordering::SeqCst) == NAPPING {
                core.kick();
            }
        }
    }

    pub(super) fn spawn_threads(self: &Arc<Self>, running: &Running) -> Result<()> {
        for index in 0..running.cores.len() {
            let device = self.clone();
            weft_link::spawn_quietly(&format!("weft-engine{index}"), move || match device.settings.cores.get(index) {
                Some(&id) => device.poll_without_rest(&device.cores()[index], id),
                None => device.cover(&device.cores()[index]),
            })?;
        }
        Ok(())
    }

    fn poll_without_rest(&self, core: &Core, id: usize) {
        core_affinity::set_for_current(core_affinity::CoreId { id });
        let (mut looked, mut quiet_since) = (self.now(), self.now());
        while !self.is_closed.load(Ordering::Relaxed) {
            if (0..64)
                .filter_map(|_| core.lock_politely().map(|engine| self.turn_locked(engine)))
                .filter(|&worked| worked)
                .count()
                > 0
            {
                quiet_since = self.now();
            }
            self.glance_at_doorbell(core, &mut looked);
            self.look_for_program(&mut quiet_since);
        }
    }

    /// Now and then while there is nothing else to do.
    fn look_for_program(&self, since: &mut Instant) {
        if self.now() - *since >= LONELY {
            weft_link::exit_if_deserted();
            *since = self.now();
        }
    }

    /// A link's doorbell also announces new peers and dead ones, which a thread that never sleeps would miss.
    fn glance_at_doorbell(&self, core: &Core, looked: &mut Instant) {
        if core.doorbell.is_some() && self.now() - *looked >= LAST_NAP {
            core.wait(Duration::ZERO, || self.now());
            *looked = self.now();
        }
    }

    /// Turns the engine whenever no caller does.
    fn cover(&self, core: &Core) {
        let _ = rustix::thread::set_current_timer_slack(1000.try_into().ok());
        let (mut seen, mut nap, mut checked) = (0, FIRST_NAP, self.now());
        let (mut last_caller, mut last_traffic, mut looked) = (Instant(0), self.now(), self.now());
        let take_nap = |length| {
            core.rest.store(NAPPING, Ordering::SeqCst);
            let length = if core.relieved.load(Ordering::SeqCst) { Duration::ZERO } else { length };
            core.wait(length, || self.now());
        };
        while !self.is_closed.load(Ordering::SeqCst) {
            let (now, is_relieved) = (self.now(), core.relieved.swap(false, Ordering::SeqCst));
            let turns = core.turns.load(Ordering::Relaxed);
            if std::mem::replace(&mut seen, turns) != turns {
                (last_caller, last_traffic) = (now, now);
                if !is_relieved {
                    take_nap(nap);
                    nap = LAST_NAP.min(2 * nap);
                    continue;
                }
            }
            nap = FIRST_NAP;
            let (has_company, silence) = (now - last_caller < RECENT, now - last_traffic);
            let Some(engine) = core.lock_politely() else { continue };
            if self.turn_locked(engine) {
                last_traffic = now;
                // A program that spins on memory answers within microseconds, once it has the core. Its answer then
                // carries the acknowledgement, the peer polls for that, and neither needs this thread again.
                if has_company && core.lock().has_lazy_acks() {
                    take_nap(FIRST_NAP);
                }
                self.glance_at_doorbell(core, &mut looked);
            } else if has_company || silence >= SPIN {
                self.sleep(core, (silence / 8).clamp(SHORTEST_SLEEP, LONGEST_SLEEP));
                self.look_for_program(&mut checked);
            }
        }
    }

    /// Sleeps until there is work, or for `backoff` where nothing would announce that.
    fn sleep(&self, core: &Core, backoff: Duration) {
        let mut engine = core.lock();
        core.rest.store(ASLEEP, Ordering::SeqCst);
        let limit = match core.doorbell {
            Some(_) if !engine.link.arm_doorbell() => {
                engine.do_chores();
                Duration::ZERO
            }
            Some(_) if !engine.is_held_up() => DOORBELL_SLEEP,
            _ => backoff,
        };
        // Errands that are overdue wait for a thread that holds the tables.
        let errands = self.errands.due().max(self.now() + SHORTEST_SLEEP);
        let limit = limit.min(engine.deadline().min(errands) - self.now());
        drop(engine);
        core.wait(limit, || self.now());
    }
}

/// Refuses a CPU that the engine's thread could not be pinned to.
pub fn check_cores(settings: &Settings) -> std::result::Result<(), OpenError> {
    let cores = &settings.cores;
    let is_refused = |&&id: &&usize| !core_affinity::set_for_current(core_affinity::CoreId { id });
    let refused =
        (!cores.is_empty()).then(|| std::thread::scope(|scope| scope.spawn(|| cores.iter().find(is_refused)).join()));
    match refused {
        Some(Ok(Some(id))) => Err(OpenError {
            errno: libc::EINVAL,
            message: format!(
                "CPU {id} is not available to this process; give --cores from those that `lscpu` lists as on-line"
            ),
        }),
        _ => Ok(()),
    }
}
