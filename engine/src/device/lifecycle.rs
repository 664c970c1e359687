//! The link's life: it starts with the first queue pair or bound port, and stops when the program closes the device.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use weft_link::OpenError;
use weft_verbs::Status;

use super::core::Core;
use super::state::{Control, Device, Drive};
use super::threads;
use crate::carrier::{Carriers, Cx, FastPaths, Network};
use crate::error::explain;
use crate::stats::Stats;
use crate::{Error, PortEvent, Result, Rng, frames, summary};

/// How long a program that is leaving waits for its peers to confirm the close.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// Keeps the link from stopping. When the last is dropped, the device closes its descriptors and ends its threads.
pub struct Hold(Arc<Device>);

impl Drop for Hold {
    fn drop(&mut self) {
        let control = &mut *self.0.control();
        control.holds -= 1;
        let is_running = self.0.network().is_some() || self.0.has_failed.load(Ordering::SeqCst);
        if control.holds == 0 && is_running {
            self.0.close_connections();
            self.0.stop(control);
        }
    }
}

impl Device {
    /// Says that the program has something open that may come to need the link.
    pub fn hold(self: &Arc<Self>) -> Hold {
        self.control().holds += 1;
        Hold(self.clone())
    }

    /// Whether a forked child can go on with its copy: there is no link, thread or held lock to inherit.
    pub fn is_dormant(&self) -> bool {
        self.control.try_lock().is_ok()
            && self.addresses.try_lock().is_ok()
            && self.network.try_lock().is_ok_and(|network| network.is_none())
            && self.cores().iter().all(Core::is_unlocked)
    }

    /// Opens the link and starts the threads, unless they run already. After a failure nothing is left of either.
    pub(super) fn start(self: &Arc<Self>, control: &mut Control) -> Result<Arc<Network>> {
        if self.deferred.port.get() == PortEvent::Failed || control.is_exiting {
            return Err(Error(libc::ENETDOWN));
        }
        if let Some(network) = self.network() {
            return Ok(network);
        }

        self.open_link(control).map_err(|error| {
            self.stop(control);
            control.report(error)
        })
    }

    fn open_link(self: &Arc<Self>, control: &mut Control) -> Result<Arc<Network>, OpenError> {
        let engines = self.settings.cores.len().max(1);
        threads::check_cores(&self.settings)?;
        // The children of one parent may each start their copy.
        control.random = Rng::unpredictable();
        let open_port = control.open_port.take();
        let open = |contexts| match open_port {
            Some(port) => frames::open(port, contexts),
            None => self.carrier_kind.open(&self.settings, contexts),
        };
        let network = self.install(control, engines, open)?;

        for index in 0..engines {
            control.threads.push(self.spawn_thread(index).map_err(threads::cannot_start_thread)?);
        }
        Ok(network)
    }

    /// Gives each engine the carrier that `open` makes for it.
    pub(super) fn install(
        &self,
        control: &mut Control,
        engines: usize,
        open: impl FnOnce(Vec<Cx>) -> Result<Carriers, OpenError>,
    ) -> Result<Arc<Network>, OpenError> {
        let cores = self.cores.get_or_init(|| (0..engines).map(|_| Core::new()).collect());

        let mut contexts = Vec::new();
        for (index, core) in cores.iter().enumerate() {
            let stats = (self.drive != Drive::Manual).then(|| Stats::new(index).map(Arc::new)).transpose();
            if let (0, Ok(Some(stats))) = (index, &stats) {
                self.deferred.port.publish_in(stats);
                stats.mailbox().open();
            }
            contexts.push(Cx {
                index,
                settings: self.settings.clone(),
                keys: control.keys.clone(),
                addresses: self.addresses.clone(),
                random: control.random.split(),
                doorbell: core.doorbell.clone(),
                deferred: self.deferred.clone(),
                stats: stats.map_err(|error| explain("cannot share the statistics", error))?,
                meter: summary::meter(std::ptr::from_ref(core).addr()),
                fast_paths: FastPaths::ALL,
            });
        }

        let (carriers, network) = open(contexts)?;
        for (core, carrier) in cores.iter().zip(carriers) {
            core.lock().carrier = Some(carrier);
        }
        Ok(self.set_network(network))
    }

    /// Waits, for a bounded time, until the connections that are closing have closed.
    pub fn settle(&self) {
        if self.drive == Drive::Manual {
            return;
        }

        let deadline = self.now() + CLOSE_TIMEOUT;
        let is_closing = |core: &Core| core.lock().carrier().is_some_and(|carrier| carrier.is_closing_any());
        while self.cores().iter().any(is_closing) && self.now() < deadline {
            if !self.turn_all() {
                std::thread::sleep(Duration::from_micros(50));
            }
        }

        // The last acknowledgement may still be in a queue.
        self.turn_all();
    }

    /// Every engine gets its turn, because one may have to pass frames on for another.
    fn turn_all(&self) -> bool {
        (0..self.cores().len()).filter(|&index| self.turn(index)).count() > 0
    }

    /// Closes every connection in good order. No registered memory is touched afterwards.
    fn close_connections(&self) {
        if self.has_failed.load(Ordering::SeqCst) {
            return;
        }

        self.send_all_posted();
        for index in 0..self.cores().len() {
            let _ = self.with_carrier(index, |carrier| carrier.close_all());
        }
        self.settle();

        for (index, totals) in self.totals().iter().enumerate() {
            let counters = totals.named_counters().into_iter().chain(totals.named_drops());
            let words: Vec<_> =
                counters.filter(|&(_, count)| count > 0).map(|(name, count)| format!("{name}={count}")).collect();
            tracing::info!("engine {index}: {}", words.join(" "));
        }
    }

    /// Ends the threads, closes the link, and forgets all that belonged to it. The device can then start again.
    fn stop(&self, control: &mut Control) {
        self.cores().iter().for_each(Core::stop);
        for thread in control.threads.drain(..) {
            let _ = thread.join();
        }
        self.cores().iter().for_each(Core::close_carrier);

        self.forget_network();
        control.qps.give_up_slots();
        control.ports = Default::default();
        control.connector = None;
        // Dropping some work may defer more.
        while !self.deferred.take().is_empty() {}

        self.deferred.port.reset();
        self.has_failed.store(false, Ordering::SeqCst);
        self.cores().iter().for_each(|core| core.sleep.reset());
    }

    /// Closes the link for good, in a process whose thread `exiting` is in `exit`.
    pub fn close_at_exit(&self, exiting: libc::pthread_t) {
        let control = &mut *self.control();
        control.is_exiting = true;
        // That one never returns.
        control.threads.retain(|thread| thread.as_pthread_t() != exiting);

        self.close_connections();
        self.stop(control);
    }

    /// Gives the device up after a panic, which may have left any of its state half changed.
    ///
    /// All work is flushed, and the program gets `IBV_EVENT_DEVICE_FATAL`. It may close the device and open it again.
    /// The caller must hold none of the device's locks.
    pub fn fail(&self) {
        self.give_up(|| {
            tracing::error!("the device has failed through a bug in weft; please report the message above")
        });
    }

    /// [`Self::fail`] for any cause. `explain` is called unless the device has been given up before.
    pub(super) fn give_up(&self, explain: impl FnOnce()) {
        if self.has_failed.swap(true, Ordering::SeqCst) {
            return;
        }
        explain();
        self.deferred.port.report(PortEvent::Failed);

        // Whatever panics here is skipped, and the rest is still done.
        let attempt = |step: &dyn Fn()| drop(catch_unwind(AssertUnwindSafe(step)));
        for core in self.cores() {
            attempt(&|| core.lock().carrier().into_iter().for_each(|carrier| carrier.reset_all()));
        }
        for qp in self.qps.all() {
            attempt(&|| {
                let mut inner = qp.lock();
                inner.detach();
                inner.with_queues(|queues| queues.fail_oldest(Status::Flushed, self.now()));
            });
        }

        self.cores().iter().for_each(Core::stop);
    }
}

impl Control {
    /// Logs why the link did not open, unless the last try failed in the same way.
    pub(super) fn report(&mut self, error: OpenError) -> Error {
        if self.last_open_error.replace(error.message.clone()).as_ref() != Some(&error.message) {
            tracing::error!("{error}");
        }
        Error(error.errno)
    }
}
