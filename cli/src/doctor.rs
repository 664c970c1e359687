//! `weft doctor`: checks what a link needs, and gives the cure for each fault.

use std::fmt::Display;
use std::fs;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use weft_engine::Settings;
use weft_engine::settings::{Definition, LinkSpec};
use weft_link::dpdk::pci::{self, Function};
use weft_link::dpdk::{self, Device};
use weft_link::{local, switch};
use weft_wire::digest::Kernel;

use crate::flags::SettingFlags;
use crate::{bind, library};

const EXAMPLES: &str = "\
It changes nothing, and does not start the port. The exit status is 1 if the link cannot work.

Examples:
  weft doctor
  weft doctor --link 0000:03:00.4 --mtu 9000";

/// What DPDK's qede driver loads when it starts.
const QEDE_FIRMWARE: &str = "/lib/firmware/qed/qed_init_values-8.40.33.0.bin";

/// Check that this host is ready for a link
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    settings: SettingFlags,
}

#[derive(Default)]
struct Report {
    faults: usize,
}

impl Report {
    /// Something without which the link cannot work.
    fn need(&mut self, subject: &str, finding: Result<impl Display, impl Display>) {
        self.faults += usize::from(finding.is_err());
        Self::line(subject, finding, "FAULT");
    }

    /// Something without which it works less well.
    fn want(&self, subject: &str, finding: Result<impl Display, impl Display>) {
        Self::line(subject, finding, "warning");
    }

    fn line(subject: &str, finding: Result<impl Display, impl Display>, otherwise: &str) {
        match finding {
            Ok(text) => println!("{:8}{subject:13}{text}", "ok"),
            Err(text) => println!("{otherwise:8}{subject:13}{text}"),
        }
    }
}

fn either(holds: bool, good: impl Into<String>, bad: impl Into<String>) -> Result<String, String> {
    if holds { Ok(good.into()) } else { Err(bad.into()) }
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let mut given = args.settings.given()?;
    // A port can be examined before it has an address.
    let settings = given.resolve().or_else(|error| {
        let has_address = given.variables().any(|(name, _)| name == "WEFT_ADDR");
        let addr = Definition::nearest("addr").filter(|_| !has_address).ok_or(error)?;
        given.set_flag(addr, "192.0.2.1/24");
        given.resolve()
    })?;
    let mut report = Report::default();
    report.need("weft", library::find(library::PROVIDER).map(|path| path.display().to_string()));
    report.need("rdma-core", rdma_core());
    let kernel = Kernel::supported().next().map_or("portable", |kernel| kernel.name());
    let slow = "no SSE4.2, PCLMULQDQ and AVX2, so checksums are slower; in a guest, pass the host's CPU model through";
    report.want("CPU", either(kernel != "portable", format!("CRC and checksums use {kernel}"), slow));
    if !settings.cores.is_empty() {
        report.need("cores", weft_engine::check_cores(&settings).map(|()| "available"));
    }
    match &settings.link {
        LinkSpec::Local => report.need("link", local::open().map(|_| "shared memory works")),
        LinkSpec::Switch(name) => {
            report.need("switch", switch::describe(name).map(|port| format!("serves {:?}", port.addresses)))
        }
        LinkSpec::Dpdk(device) => check_port(&mut report, &Device::parse(device), &settings),
    }
    let is_sound = report.faults == 0;
    println!(
        "\n{} {}",
        settings.link,
        if is_sound { "should work." } else { "cannot work until the faults are mended." }
    );
    Ok(if is_sound { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn rdma_core() -> Result<String, String> {
    let version = |name: &str| {
        let c_name = std::ffi::CString::new(name).ok()?;
        // SAFETY: the name ends in a NUL, and rdma-core's constructors only set up its own tables.
        let handle = unsafe { libc::dlopen(c_name.as_ptr(), libc::RTLD_LAZY) };
        let maps = fs::read_to_string("/proc/self/maps").ok().filter(|_| !handle.is_null())?;
        Some(maps.lines().find_map(|row| Some(&row[row.rfind(name)?..]))?.to_owned())
    };
    let found = version("libibverbs.so.1").zip(version("librdmacm.so.1"));
    found.map(|(verbs, cm)| format!("{verbs}, {cm}")).ok_or("missing; install libibverbs1 and librdmacm1".into())
}

fn check_port(report: &mut Report, device: &Device, settings: &Settings) {
    let nic = device.is_pci().then(|| Function::find(&device.name));
    let driver = match &nic {
        Some(Ok(nic)) => nic.dpdk_driver(),
        Some(Err(_)) => None,
        None => Some(device.name.trim_end_matches(|letter: char| letter.is_ascii_digit())),
    };
    match (dpdk::load(), driver) {
        (Err(error), _) => report.need("DPDK", Err::<&str, _>(error)),
        (Ok(dpdk), None) => {
            report.want("DPDK", Err::<&str, _>(format!("{}; the NIC's driver is unknown", (dpdk.version)())))
        }
        (Ok(dpdk), Some(driver)) => {
            let missing = format!("has no driver {driver}; check the name, or build weft with a DPDK that has it");
            report.need(
                "DPDK",
                either((dpdk.has_driver)(driver), format!("{} with {driver}", (dpdk.version)()), missing),
            );
        }
    }
    match nic {
        Some(Ok(nic)) => check_nic(report, &nic, settings),
        Some(Err(error)) => report.need("device", Err::<&str, _>(error)),
        None => {
            report.need("device", device.check(settings.mtu).map(|()| device));
            // tap has jumbo frames from DPDK 23.11.
            let is_old = dpdk::load().is_ok_and(|dpdk| (dpdk.version)().as_str() < "DPDK 23.11");
            for (name, most) in [("net_af_xdp", 3498), ("net_tap", if is_old { 1504 } else { u16::MAX })] {
                if driver == Some(name) && settings.mtu > most {
                    report.need("MTU", Err::<&str, _>(format!("too large for {name}; give --mtu {most} or less")));
                }
            }
            let needed = match driver {
                Some("net_af_packet") => CapabilitySet::NET_RAW,
                Some("net_af_xdp" | "net_tap") => CapabilitySet::NET_RAW | CapabilitySet::NET_ADMIN,
                _ => return,
            };
            let cure = "this driver needs CAP_NET_RAW or more; run as root, or attach to a `weft switch` that does";
            report.need("permissions", either(has(needed), "privileged", cure));
        }
    }
}

fn has(needed: CapabilitySet) -> bool {
    capabilities(None).is_ok_and(|held| held.effective.contains(needed))
}

fn check_nic(report: &mut Report, nic: &Function, settings: &Settings) {
    let address = &nic.address;
    match nic.iommu_group() {
        _ if bind::is_iommu_waived() => report.want("IOMMU", Err::<&str, _>("off, so the NIC can write anywhere")),
        Some(group) => report.need("IOMMU", check_group(nic).map(|()| format!("{address} is in group {group}"))),
        None => report.need("IOMMU", Err::<&str, _>(format!("{address} is behind none; {}", bind::NO_IOMMU))),
    }
    report.need("binding", nic.check().map(|()| format!("{address} is ready for DPDK, and this user may open it")));
    if let Some(pid) = bind::holder(nic) {
        report.need(
            "owner",
            Err::<&str, _>(format!("process {pid} has the port; end it, or share through `weft switch`")),
        );
    }
    let (mtu, queues) = (settings.mtu, settings.cores.len().max(1));
    let options = dpdk::Options { device: address.clone(), mtu, queues, offloads: settings.offloads, eal: Vec::new() };
    let needed = dpdk::load().map_or(0, |dpdk| (dpdk.memory)(&options).div_ceil(1 << 20));
    let free = pci::free_huge_memory() >> 20;
    let cure = format!("{free} MiB are free of the {needed} needed; run `sysctl vm.nr_hugepages={}`", needed.max(512));
    let pages = either(free >= needed, format!("{free} MiB are free, and about {needed} needed"), cure);
    // Without an IOMMU, only huge pages have addresses that a NIC can use.
    if bind::is_iommu_waived() {
        report.need("huge pages", pages)
    } else {
        report.want("huge pages", pages)
    }
    let lockable = getrlimit(Resource::Memlock).current.filter(|_| !has(CapabilitySet::IPC_LOCK));
    let cure = format!("VFIO pins about {needed} MiB; raise `ulimit -l` in /etc/security/limits.conf");
    report.need("memlock", either(lockable.is_none_or(|bytes| bytes >> 20 >= needed), "enough", cure));
    check_cores(report, nic, settings);
    match nic.id().0 {
        pci::QLOGIC => {
            let cure = format!("{QEDE_FIRMWARE} is missing; take it from linux-firmware, and uncompress it");
            report.need("firmware", either(Path::new(QEDE_FIRMWARE).exists(), QEDE_FIRMWARE, cure));
            report.need("functions", check_siblings(nic).map(|()| "the kernel drives no other on this card"));
        }
        pci::CHELSIO => {
            let advice =
                "it cannot be read under vfio-pci; it must be 1.25.6.0 or later, as `ethtool -i` shows under cxgb4";
            report.want("firmware", Err::<&str, _>(advice));
        }
        _ => {}
    }
}

/// DPDK's qede driver cannot share a card with Linux's, except through a virtual function.
fn check_siblings(nic: &Function) -> Result<(), String> {
    let slot = |function: &Function| function.address.rsplit_once('.').map(|(slot, _)| slot.to_owned());
    let others = Function::all_in(Path::new(pci::DEVICES)).into_iter().filter(|other| other.address != nic.address);
    let mut siblings = others.filter(|other| slot(other) == slot(nic) && !other.is_virtual_function());
    match siblings.find(|other| other.driver().is_some_and(|driver| driver != pci::VFIO)) {
        Some(other) if !nic.is_virtual_function() => {
            Err(format!("the kernel has part of this card; {}", release(&other)))
        }
        _ => Ok(()),
    }
}

/// How to take a function from the kernel.
fn release(function: &Function) -> String {
    match function.is_network() && function.check_function().is_ok() {
        true => format!("run `weft bind {}`", function.address),
        false => {
            format!("if {0} is not in use, run `echo {0} >/sys/bus/pci/devices/{0}/driver/unbind`", function.address)
        }
    }
}

/// VFIO hands out a group only if the kernel drives nothing else in it.
fn check_group(nic: &Function) -> Result<(), String> {
    let is_harmless = |driver: &str| [pci::VFIO, "pci-stub", "pcieport"].contains(&driver);
    for other in Function::all_in(&nic.path.join("iommu_group/devices")) {
        if let Some(driver) = other.driver().filter(|driver| other.address != nic.address && !is_harmless(driver)) {
            return Err(format!("{} shares the group and is bound to {driver}; {}", other.address, release(&other)));
        }
    }
    Ok(())
}

fn check_cores(report: &Report, nic: &Function, settings: &Settings) {
    let Some(node) = nic.numa_node() else { return };
    let near = fs::read_to_string(nic.path.join("local_cpulist")).unwrap_or_default();
    let is_near = |cpu| Path::new(&format!("/sys/devices/system/node/node{node}/cpu{cpu}")).exists();
    let place = format!("the NIC is on node {node}, with CPUs {}", near.trim());
    report
        .want("NUMA", either(settings.cores.iter().all(is_near), &place, format!("{place}; give --cores from those")));
}
