//! Opens a port (the EAL, the device, its queues, and then the start), and closes it.

use std::ffi::{CStr, CString};
use std::{io, panic, ptr};

use dpdk_sys::*;
use weft_link::dpdk::{Device, Level, Log, Memory, Options, limits};
use weft_link::steering::{Port, Rss};
use weft_link::{HiddenOffloads, Link, LinkInfo, OpenError, Sharing};

use crate::link_state::LinkState;
use crate::memory::{BUFFERS, Budget, CACHE};
use crate::plan::Plan;
use crate::queue::{self, Queue};
use crate::quirks::Quirks;
use crate::wake::Source;
use crate::{eal, firmware, memif};

const ANY_NODE: i32 = -1;

/// See [`weft_link::dpdk::Driver::open`].
pub fn open(options: &Options, log: Log) -> Result<Port, OpenError> {
    eal::set_log(log);
    // The caller has its own copy of the standard library, which could not catch a panic of this one.
    let outcome = panic::catch_unwind(|| Opening::new(options).open(options)).unwrap_or_else(|_| {
        Err(OpenError { errno: libc::EIO, message: "weft failed while it opened the port; please report this".into() })
    });
    outcome.map_err(|error| if has_unpinned_memory() { limits::unpinned(memory(options)) } else { error })
}

/// See [`weft_link::dpdk::Driver::close`].
///
/// # Safety
///
/// Every queue must have been dropped.
pub unsafe fn close(options: &Options) -> bool {
    // memif has no lock between its closing and its callbacks. qede cannot close without its interrupts.
    let threads_first = Opening::new(options).quirks.has_peer;
    // SAFETY: only the queues use DPDK.
    unsafe { eal::stop(threads_first, queue::has_unreturned_frames()) }
}

/// What DPDK will map for a port.
pub fn memory(options: &Options) -> Memory {
    Opening::new(options).budget.memory()
}

/// See [`weft_link::dpdk::Driver::firmware`].
pub fn firmware(options: &Options) -> Option<Result<String, OpenError>> {
    Opening::new(options).quirks.loads_firmware.then(|| firmware::check().map(String::from))
}

fn has_unpinned_memory() -> bool {
    // SAFETY: it only reads.
    unsafe { weft_has_unpinned_memory() }
}

/// What is known of a port before DPDK starts.
struct Opening {
    device: Device,
    /// Which of the function's ports to use.
    nth: u32,
    quirks: Quirks,
    budget: Budget,
    /// Receive interrupts would be of use, if the driver has them.
    wants_interrupts: bool,
}

impl Opening {
    fn new(options: &Options) -> Self {
        let mut device = Device::parse(&options.device);
        let mut quirks = Quirks::of(&device);
        let mut nth = 0;
        let mut wants_interrupts = false;

        // A NIC takes three arguments that are weft's own.
        if device.is_pci() {
            // No port has this number, so text that is not a number is reported as a missing port.
            nth = device.remove("port").map_or(0, |port| port.parse().unwrap_or(u32::MAX));

            let mut is_turned_off = |key| device.remove(key).as_deref() == Some("0");
            wants_interrupts = !is_turned_off("interrupts") && !quirks.lacks_interrupts;
            if is_turned_off("in_order") && quirks.handover == WEFT_EACH_APART {
                quirks.handover = WEFT_AS_ONE;
            }
        }
        wants_interrupts &= options.may_sleep && options.queues == 1;

        (quirks.arguments)(&mut device, options.mtu, options.queues);
        let budget = Budget::new(&device, &quirks, options, limits::lockable_bytes());
        Self { device, nth, quirks, budget, wants_interrupts }
    }

    fn open(&self, options: &Options) -> Result<Port, OpenError> {
        eal::check_linking()?;

        let name = &self.device.name;
        if !self.device.is_pci() && !eal::has_driver(name) {
            let message =
                format!("DPDK has no driver for {name}; give a PCI address, net_memif, net_af_packet or net_af_xdp");
            return Err(OpenError { errno: libc::ENODEV, message });
        }
        if self.quirks.has_peer {
            memif::remove_stale_socket(&self.device);
        }

        if self.quirks.loads_firmware {
            firmware::check()?;
        }

        let memory = self.budget.memory();
        let arguments = eal::arguments(&self.device, memory, &options.eal)?;
        // SAFETY: no thread of DPDK's runs yet.
        unsafe { weft_set_shortest_alarm(self.quirks.shortest_alarm.as_micros() as u64) };
        eal::start(&arguments, !self.device.is_pci()).map_err(|errno| self.failure("DPDK cannot start for", errno))?;

        let (port, mut capabilities) = self.find()?;
        capabilities.offloads = self.quirks.allow(capabilities.offloads, options.offloads);
        let plan = Plan::new(&capabilities, &self.quirks, options.mtu, options.queues, self.budget.rx_ring);
        let plan = plan.map_err(|most| OpenError {
            errno: libc::EINVAL,
            message: format!("{name} cannot carry an MTU of {}; give --mtu {most} or less", options.mtu),
        })?;

        let pools = (0..plan.queues).map(|index| self.create_pool(port, index)).collect::<Result<Vec<_>, _>>()?;
        let interrupt = self.bring_up(port, &plan, &pools)?;
        if has_unpinned_memory() {
            return Err(limits::unpinned(memory));
        }

        let rss = plan.rss.clone().and_then(|rss| steer(port, rss));
        // SAFETY: a driver's name is a constant string.
        let driver = unsafe { CStr::from_ptr(capabilities.driver) };
        let source = interrupt.or_else(|| self.kernel_socket(options));
        eal::log(Level::Debug, &format!("{driver:?} on {name}: {plan:?}, woken by {source:?}"));

        if !self.quirks.has_peer {
            // SAFETY: the port has started.
            self.check("cannot watch", unsafe { weft_port_watch(port) })?;
        }
        let links = self.make_links(port, pools, &plan, options.mtu, source);
        let links = links.map_err(|error| limits::refusal(&format!("cannot watch {name}"), &error))?;
        Ok(Port { links, rss })
    }

    /// Makes a link of each queue of a port that has started. `pools` has each queue's mbufs.
    fn make_links(
        &self,
        port: u16,
        pools: Vec<*mut rte_mempool>,
        plan: &Plan,
        mtu: u16,
        source: Option<Source>,
    ) -> io::Result<Vec<Box<dyn Link>>> {
        let info = LinkInfo {
            mac: self.mac(port),
            mtu,
            addresses: Vec::new(),
            routing: Default::default(),
            sharing: Sharing::Owned,
            buffers: BUFFERS,
            checksums_ipv4: plan.offloads.tx_tcp_checksum,
            checksums_ipv6: plan.checksums_ipv6,
            hidden_offloads: HiddenOffloads {
                verifies_checksums: plan.offloads.rx_checksum,
                scatters: plan.offloads.rx_scatter,
                longest_run: (plan.merge_limit > 1).then_some(plan.merge_limit),
            },
        };

        let calls_libc = !self.device.is_pci() && !self.quirks.has_peer;
        let open = if calls_libc { Queue::<true>::open } else { Queue::<false>::open };

        let mut links = Vec::new();
        for (index, pool) in (0..).zip(pools) {
            let link_state = (index == 0).then(|| LinkState::new(port, &self.device, &self.quirks));
            links.push(open((port, index), pool, plan, &self.quirks, info.clone(), link_state, source)?);
        }
        Ok(links)
    }

    /// Probes a virtual device, and returns the port's number in DPDK with what it can do.
    fn find(&self) -> Result<(u16, weft_capabilities), OpenError> {
        let text = |text: String| CString::new(text).unwrap_or_default();
        let mut capabilities = weft_capabilities::default();
        // SAFETY: the strings end in a NUL, and the EAL has started.
        unsafe {
            if !self.device.is_pci() {
                self.check("cannot open", rte_dev_probe(text(self.device.to_string()).as_ptr()))?;
            }

            let name = text(self.device.name.clone());
            let ports = (0..).take_while(|&nth| weft_port_find(name.as_ptr(), nth) >= 0).count();
            let port = weft_port_find(name.as_ptr(), self.nth);
            if port < 0 && ports > 0 {
                return Err(self.no_such_port(ports));
            }
            self.check("the driver cannot start", port.min(0))?;
            self.check("cannot query", weft_port_describe(port as u16, &raw mut capabilities))?;
            Ok((port as u16, capabilities))
        }
    }

    /// The error for a `port=` that is none of the function's `ports`.
    fn no_such_port(&self, ports: usize) -> OpenError {
        let cure = match ports {
            1 => "it has only one, so leave `port=` out of --link".into(),
            _ => format!("give `port=` a number from 0 to {}", ports - 1),
        };
        OpenError { errno: libc::ENODEV, message: format!("there is no such port on {}; {cure}", self.device.name) }
    }

    /// The socket of a kernel interface's only queue.
    fn kernel_socket(&self, options: &Options) -> Option<Source> {
        let mut descriptor = 0;
        // SAFETY: it writes at most one.
        let is_found = unsafe { weft_take_queue_descriptors(&raw mut descriptor, 1) } == 1;
        (is_found && self.quirks.is_kernel && options.queues == 1).then_some(Source::Socket(descriptor))
    }

    /// Makes one queue's pool, on the port's NUMA node if that has room.
    fn create_pool(&self, port: u16, index: u16) -> Result<*mut rte_mempool, OpenError> {
        let name = CString::new(format!("weft{index}")).unwrap_or_default();
        let size = self.budget.pool;
        // SAFETY: the name ends in a NUL, and the port exists.
        unsafe {
            let create = |node| weft_pool_create(name.as_ptr(), size.count, CACHE, size.room, node);
            let mut pool = create(rte_eth_dev_socket_id(port));
            if pool.is_null() {
                pool = create(ANY_NODE);
            }
            if pool.is_null() { Err(self.failure("there is no memory for", weft_errno())) } else { Ok(pool) }
        }
    }

    /// Configures and starts the port. Returns its receive interrupt, if that is wanted and can be had.
    fn bring_up(&self, port: u16, plan: &Plan, pools: &[*mut rte_mempool]) -> Result<Option<Source>, OpenError> {
        let attempt = |interrupts| self.configure(port, plan, pools, interrupts).and_then(|()| self.start(port));

        if self.wants_interrupts {
            // A driver refuses them under UIO, or with too few vectors.
            match attempt(true) {
                Ok(()) => {
                    // SAFETY: the port has started.
                    let fd = unsafe { weft_queue_interrupt_fd(port) };
                    return Ok((fd >= 0).then_some(Source::Interrupt { fd, port }));
                }
                Err(error) => eal::log(Level::Debug, &format!("doing without receive interrupts: {error}")),
            }
        }
        attempt(false).map(|()| None)
    }

    /// Configures the port, which is stopped, and a queue on each pool.
    fn configure(&self, port: u16, plan: &Plan, pools: &[*mut rte_mempool], interrupts: bool) -> Result<(), OpenError> {
        let (key, key_size) = match &plan.rss {
            Some(rss) => (rss.key.as_ptr(), rss.key.len() as u8),
            None => (ptr::null(), 0),
        };
        // SAFETY: the port exists, and the key has that size.
        let status =
            unsafe { weft_port_configure(port, plan.queues, plan.mtu, plan.offloads, interrupts, key, key_size) };
        self.check("cannot configure", status)?;

        for (index, &pool) in (0..).zip(pools) {
            // SAFETY: the port is configured, and the pool exists.
            let status = unsafe { weft_queue_setup(port, index, plan.rx_ring, plan.tx_ring, pool) };
            self.check("cannot set up a queue of", status)?;
        }

        // Some NICs go by the configuration, and others need this call.
        if self.device.is_pci() && plan.mtu > 1500 {
            // SAFETY: the port exists.
            unsafe { rte_eth_dev_set_mtu(port, plan.mtu) };
        }
        Ok(())
    }

    fn start(&self, port: u16) -> Result<(), OpenError> {
        if self.quirks.has_peer {
            // SAFETY: the port has not started.
            unsafe { weft_memif_watch(port) };
        }
        if self.quirks.has_peer && !memif::is_server(&self.device) {
            memif::keep_connecting(port);
            return Ok(());
        }
        // SAFETY: the port is configured.
        unsafe {
            self.check("cannot start", rte_eth_dev_start(port))?;
            // For neighbour discovery. A driver that lacks the call filters nothing.
            rte_eth_allmulticast_enable(port);
        }
        Ok(())
    }

    /// The address to send from: the port's, with its last bit flipped if the kernel's end uses that one.
    fn mac(&self, port: u16) -> [u8; 6] {
        let mut mac = rte_ether_addr::default();
        // SAFETY: the port exists.
        unsafe { rte_eth_macaddr_get(port, &raw mut mac) };
        mac.addr_bytes[5] ^= u8::from(self.quirks.shares_mac);
        mac.addr_bytes
    }

    fn check(&self, step: &str, status: i32) -> Result<(), OpenError> {
        if status < 0 { Err(self.failure(step, -status)) } else { Ok(()) }
    }

    /// The error for a step that failed. DPDK often returns no useful errno, so the cure follows from what it printed.
    fn failure(&self, step: &str, errno: i32) -> OpenError {
        let name = &self.device.name;
        let output = eal::panic().unwrap_or_else(eal::recent_output);
        let mentions = |words| output.to_lowercase().contains(words);
        let cause = if output.is_empty() { io::Error::from_raw_os_error(errno).to_string() } else { output.clone() };

        let (errno, cure) = if mentions("in use") {
            (libc::EADDRINUSE, "another process has it; end that, or choose another".into())
        } else if mentions("busy") {
            (libc::EBUSY, "another process has it; end that, or share it with `weft switch`".into())
        } else if let Some(shortage) = eal::shortage() {
            shortage
        } else if mentions("not permitted") || mentions("could not open af_packet socket") {
            (libc::EPERM, "run as root, or grant CAP_NET_RAW and CAP_NET_ADMIN".into())
        } else {
            let errno = if errno > 1 { errno } else { libc::ENODEV };
            (errno, format!("check --link and --eal, or run `weft doctor --link {name}`"))
        };
        OpenError { errno, message: format!("{step} {name} ({cause}); {cure}") }
    }
}

/// Gives the port a key and table for RSS. Returns those that are in force, if the driver lets us set or read them.
fn steer(port: u16, mut rss: Rss) -> Option<Rss> {
    let key_size = rss.key.len() as u8;
    let table_size = rss.table.len() as u16;

    // SAFETY: the sizes are those of the arrays.
    let status = unsafe { weft_port_steer(port, rss.key.as_mut_ptr(), key_size, rss.table.as_mut_ptr(), table_size) };
    (status == 0).then_some(rss)
}
