//! The whole RDMA device: its engines, and the tables that they all share.

mod connections;
mod direct;
mod drive;
mod errands;
mod links;
mod ports;
mod qps;

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

pub use connections::Offer;
use crossbeam::utils::CachePadded;
use direct::Directory;
use drive::Core;
pub use drive::{Drive, check_cores};
pub(crate) use errands::Errands;
use ipnet::IpNet;
pub use links::{addresses, open_port};
use ports::Ports;
pub use ports::{BindOptions, Binding};
pub(crate) use ports::{Lease, Scope};
use qps::QpTable;
pub use qps::{Change, MAX_QPS, Sends};
use weft_link::steering::{Port, Rss};
use weft_link::{Instant, Sharing};
use weft_rdmap::{Fault, Keys, Pd, Region, Stag, WindowKind};
use weft_tcp::Interface;

use crate::board::{Board, Totals};
use crate::engine::{Engine, Parting};
use crate::{Chance, Clock, Error, PortEvent, Result, Settings, lock};

/// How long a program that is leaving waits for its peers to confirm the close.
const FAREWELL: Duration = Duration::from_secs(2);

pub struct Device {
    settings: Arc<Settings>,
    clock: Clock,
    drive: Drive,
    addresses: OnceLock<Vec<IpNet>>,
    running: OnceLock<Running>,
    control: Mutex<Control>,
    errands: Arc<Errands>,
    /// Polls in a row that found nothing to do.
    idle_polls: CachePadded<AtomicU32>,
    is_closed: AtomicBool,
}

/// What exists once the link is open.
struct Running {
    cores: Vec<Core>,
    rss: Rss,
    interface: Interface,
    sharing: Sharing,
}

/// What only the calls off the data path touch.
struct Control {
    random: Chance,
    /// The original, of which each engine has a copy.
    keys: Keys,
    ports: Ports,
    qps: QpTable,
    directory: Directory,
    /// Why the link did not open, so that a program that tries again and again is told once.
    complaint: Option<String>,
}

impl Device {
    /// Opens nothing yet: the link starts with the first queue pair or bound port.
    pub fn new(settings: Settings) -> Arc<Self> {
        let drive = if settings.cores.is_empty() { Drive::Callers } else { Drive::Pinned };
        Self::assemble(settings, Clock::System, drive, Chance::unpredictable())
    }

    /// A device on a port of the caller's, with no thread: only [`Self::turn`] and posting move it.
    pub fn manual(settings: Settings, port: Port, engines: usize, clock: Clock, random: Chance) -> Result<Arc<Self>> {
        let device = Self::assemble(settings, clock, Drive::Manual, random);
        device.install(&mut device.control(), port, engines)?;
        Ok(device)
    }

    fn assemble(settings: Settings, clock: Clock, drive: Drive, random: Chance) -> Arc<Self> {
        let (keys, ports, qps, directory) = Default::default();
        Arc::new(Self {
            settings: Arc::new(settings),
            clock,
            drive,
            addresses: OnceLock::new(),
            running: OnceLock::new(),
            control: Mutex::new(Control { random, keys, ports, qps, directory, complaint: None }),
            errands: Arc::default(),
            idle_polls: CachePadded::default(),
            is_closed: AtomicBool::new(false),
        })
    }

    fn control(&self) -> MutexGuard<'_, Control> {
        lock(&self.control)
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    #[inline]
    pub fn now(&self) -> Instant {
        self.clock.now()
    }

    /// The device's addresses, which are its GIDs. This does not start the link.
    pub fn addresses(&self) -> Result<&[IpNet]> {
        if let Some(addresses) = self.addresses.get() {
            return Ok(addresses);
        }
        let found = links::addresses(&self.settings).map_err(|error| self.control().complain(error))?;
        Ok(self.addresses.get_or_init(|| found))
    }

    /// Whether a forked child can go on with its copy: there is no link, thread or held lock to inherit.
    pub fn is_dormant(&self) -> bool {
        self.control.try_lock().is_ok() && self.running.get().is_none()
    }

    pub fn is_port_up(&self) -> bool {
        self.errands.port_state() == PortEvent::Up
    }

    /// Calls `watcher` at each change of the port, from within an engine.
    pub fn watch(&self, watcher: impl Fn(PortEvent) + Send + 'static) {
        self.errands.watch(Box::new(watcher));
    }

    fn start(self: &Arc<Self>, control: &mut Control) -> Result<&Running> {
        if self.errands.port_state() == PortEvent::Failed || self.is_closed.load(Ordering::Relaxed) {
            return Err(Error(libc::ENETDOWN));
        }
        if let Some(running) = self.running.get() {
            return Ok(running);
        }
        let engines = self.settings.cores.len().max(1);
        let port = drive::check_cores(&self.settings).and_then(|()| open_port(&self.settings, engines));
        let port = port.map_err(|error| control.complain(error))?;
        // The children of one parent may each start their copy.
        control.random = Chance::unpredictable();
        let running = self.install(control, port, engines)?;
        self.spawn_threads(running)?;
        Ok(running)
    }

    fn install(&self, control: &mut Control, port: Port, engines: usize) -> Result<&Running> {
        let (queues, rss) = port.spread(engines);
        let sharing = queues[0].info().sharing;
        let (mut cores, mut interface) = (Vec::new(), None);
        for (index, link) in queues.into_iter().enumerate() {
            let link = links::dress(link, &self.settings).map_err(|error| control.complain(error))?;
            let random = control.random.split();
            let mut engine = Engine::new(index, link, self.settings.clone(), self.errands.clone(), random);
            engine.stack.keys = control.keys.clone();
            if self.drive != Drive::Manual {
                engine.set_board(Board::new(index)?);
            }
            interface.get_or_insert_with(|| engine.stack.interface.clone());
            cores.push(Core::new(engine, self.drive)?);
        }
        let interface = interface.ok_or(Error(libc::ENODEV))?;
        Ok(self.running.get_or_init(|| Running { cores, rss, interface, sharing }))
    }

    #[inline]
    fn cores(&self) -> &[Core] {
        self.running.get().map_or(&[], |running| &running.cores)
    }

    pub fn register(&self, region: Region) -> Result<Stag> {
        let control = &mut *self.control();
        let stag = control.keys.register(region, || control.random.number())?;
        Ok(self.mirror(control, stag))
    }

    /// Once this returns, no engine touches the key's earlier memory.
    pub fn reregister(&self, stag: Stag, region: Region) -> Result<()> {
        let control = &mut *self.control();
        control.keys.replace(stag, region)?;
        self.mirror(control, stag);
        Ok(())
    }

    pub fn allocate_window(&self, pd: Pd, kind: WindowKind) -> Result<Stag> {
        let control = &mut *self.control();
        let stag = control.keys.allocate_window(pd, kind, || control.random.number())?;
        Ok(self.mirror(control, stag))
    }

    /// Ends a region or a window. Once this returns, no engine touches its memory.
    pub fn remove_key(&self, stag: Stag) -> Result<()> {
        let control = &mut *self.control();
        control.keys.remove(stag)?;
        self.mirror(control, stag);
        Ok(())
    }

    fn mirror(&self, control: &Control, stag: Stag) -> Stag {
        self.cores().iter().for_each(|core| core.lock().stack.keys.mirror(&control.keys, stag));
        stag
    }

    /// Each engine's counters.
    pub fn totals(&self) -> Vec<Totals> {
        self.cores().iter().map(|core| core.lock().totals()).collect()
    }

    /// Waits, for a bounded time, until the connections that are closing have closed.
    pub fn settle(&self) {
        let deadline = self.now() + FAREWELL;
        for (index, core) in self.cores().iter().enumerate().filter(|_| self.drive != Drive::Manual) {
            while core.lock().stack.is_closing_any() && self.now() < deadline {
                if !self.turn(index) {
                    std::thread::sleep(Duration::from_micros(50));
                }
            }
            // The last acknowledgement may still be in a queue.
            self.turn(index);
        }
    }

    /// Closes every connection in good order, and stops the threads. No registered memory is touched afterwards.
    pub fn close(&self) {
        let mut control = self.control();
        control.directory = Directory::default();
        for index in 0..self.cores().len() {
            self.with_engine(index, |engine| {
                engine.stack.lobby = Default::default();
                for id in engine.stack.connections() {
                    engine.stack.release(id, Parting::Fault(Fault::Closed));
                }
            });
        }
        self.settle();
        self.is_closed.store(true, Ordering::SeqCst);
        self.cores().iter().for_each(Core::kick);
        for (index, totals) in self.totals().iter().enumerate() {
            let counters = totals.named_counters().into_iter().chain(totals.named_drops());
            let words: Vec<_> =
                counters.filter(|&(_, count)| count > 0).map(|(name, n)| format!("{name}={n}")).collect();
            tracing::info!("engine {index}: {}", words.join(" "));
        }
    }
}

impl Control {
    fn complain(&mut self, error: weft_link::OpenError) -> Error {
        if self.complaint.replace(error.message.clone()).as_ref() != Some(&error.message) {
            tracing::error!("{error}");
        }
        Error(error.errno)
    }
}
