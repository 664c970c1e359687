//! `weft bind` and `weft unbind`: move a NIC to vfio-pci, and back to the kernel's own driver.

use std::fs;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, bail, ensure};
use weft_link::dpdk;
use weft_link::dpdk::pci::{Function, VFIO};
use weft_local::interface_addresses;

use crate::{processes, unsupported};

/// What to tell the user about a NIC that is behind no IOMMU.
pub const NO_IOMMU: &str = "enable it in the firmware, and boot with intel_iommu=on on an Intel CPU. Where there is \
    none, as in most cloud guests, run `modprobe vfio && echo 1 >/sys/module/vfio/parameters/enable_unsafe_noiommu_mode`, \
    which taints the kernel and lets the NIC, and so any program that drives it, read and write all of the host's memory. \
    If the kernel lacks that file, bind the NIC to uio_pci_generic by hand, at the same risk";

/// The `driver_override` that lets the kernel pick the driver.
const ANY_DRIVER: &str = "\n";

/// The arguments of `weft bind` and `weft unbind`.
#[derive(clap::Args)]
pub struct Args {
    /// The NIC's PCI address, as `weft devices` lists it
    pci: String,

    /// Go ahead even if the NIC is in use
    #[arg(long)]
    force: bool,
}

/// Gives a NIC to vfio-pci, unless weft has no driver for it or the host is using it.
pub fn bind(args: &Args) -> Result<ExitCode> {
    let nic = find(&args.pci)?;
    let address = &nic.address;
    nic.check_function()?;
    let dpdk = dpdk::load()?;
    unsupported::find_driver(dpdk, &nic).map_err(anyhow::Error::msg)?;

    if nic.driver().as_deref() != Some(VFIO) {
        if !args.force
            && let Some(usage) = nic.interfaces().iter().find_map(|name| usage(name))
        {
            bail!("{address} is in use: {usage}; move that elsewhere, or give --force");
        }
        ensure!(nic.iommu_group().is_some() || is_iommu_waived(), "{address} is behind no IOMMU; {NO_IOMMU}");

        load_vfio()?;
        reprobe(&nic, VFIO)?;
        if nic.driver().as_deref() != Some(VFIO) {
            reprobe(&nic, ANY_DRIVER)?;
            bail!("{VFIO} refused {address}, which has its own driver again; see `dmesg`");
        }
    }
    println!("{address} is bound to {VFIO}; check the rest with `weft doctor --link {address}`");
    if let Err(error) = nic.check_siblings(dpdk) {
        println!("It cannot be used yet: {error}");
    }
    Ok(ExitCode::SUCCESS)
}

/// Gives a NIC back to whichever driver the kernel picks.
pub fn unbind(args: &Args) -> Result<ExitCode> {
    let nic = find(&args.pci)?;
    let address = &nic.address;
    if nic.driver().is_none_or(|driver| driver == VFIO) {
        // The kernel would block, with no message, until that process has closed the NIC.
        if !args.force
            && let Some(pid) = holder(&nic)
        {
            bail!("process {pid} uses {address}; end it, or give --force to wait for it");
        }
        reprobe(&nic, ANY_DRIVER)?;
    }
    match nic.driver() {
        Some(driver) => println!("{address} is bound to {driver}"),
        None => println!("{address} has no driver; load its module with modprobe"),
    }
    Ok(ExitCode::SUCCESS)
}

fn find(text: &str) -> Result<Function> {
    let nic = Function::find(text)?;
    ensure!(nic.is_network(), "{} is not a NIC; `weft devices` lists those there are", nic.address);
    ensure!(rustix::process::geteuid().is_root(), "only root may change a NIC's driver; use sudo");
    Ok(nic)
}

/// The process that has a NIC's IOMMU group open.
pub fn holder(nic: &Function) -> Option<u32> {
    let node = nic.vfio_node()?;
    let has_it_open = |&pid: &u32| {
        let descriptors = processes::descriptors(pid).unwrap_or_default();
        descriptors.iter().any(|(_, file)| *file == node)
    };
    processes::all().into_iter().find(has_it_open)
}

/// What the host uses an interface for, in words, or `None` if it would lose nothing with it.
fn usage(interface: &str) -> Option<String> {
    for (name, net) in interface_addresses() {
        if name == interface && !is_automatic(&net.to_string()) {
            return Some(format!("{interface} has the address {net}"));
        }
    }
    if has_route(interface) {
        return Some(format!("{interface} carries a route"));
    }
    upper_interface(interface).map(|upper| format!("{interface} carries {upper}"))
}

/// Whether `text` starts with a link-local or multicast IPv6 address, which every interface gets by itself.
fn is_automatic(text: &str) -> bool {
    text.starts_with("fe80") || text.starts_with("ff")
}

fn has_route(interface: &str) -> bool {
    // As bytes, since one interface whose name is not UTF-8 must not hide the routes of the others.
    let tables = ["route", "ipv6_route"].map(|table| fs::read(format!("/proc/net/{table}")).unwrap_or_default());
    let is_through_it = |row: &str| row.split_whitespace().any(|cell| cell == interface);
    String::from_utf8_lossy(&tables.concat()).lines().any(|row| is_through_it(row) && !is_automatic(row))
}

/// A VLAN, bond or bridge that is stacked on the interface.
fn upper_interface(interface: &str) -> Option<String> {
    let entries = fs::read_dir(Path::new("/sys/class/net").join(interface)).ok()?;
    entries.flatten().find_map(|entry| {
        let name = entry.file_name().into_string().ok()?;
        name.strip_prefix("upper_").map(String::from)
    })
}

/// Whether VFIO has been told to work without an IOMMU.
pub fn is_iommu_waived() -> bool {
    fs::read_to_string("/sys/module/vfio/parameters/enable_unsafe_noiommu_mode").is_ok_and(|mode| mode.trim() == "Y")
}

fn load_vfio() -> Result<()> {
    let is_loaded = || Path::new("/sys/bus/pci/drivers").join(VFIO).exists();
    if !is_loaded() {
        let _ = Command::new("modprobe").arg(VFIO).stderr(Stdio::null()).status();
    }
    ensure!(is_loaded(), "the kernel has no {VFIO} driver; run `modprobe {VFIO}` to see why");
    Ok(())
}

/// Takes the NIC from its driver, and has the kernel bind it to `wanted`.
fn reprobe(nic: &Function, wanted: &str) -> Result<()> {
    let write =
        |path: &Path, text: &str| fs::write(path, text).with_context(|| format!("cannot write {}", path.display()));
    write(&nic.path.join("driver_override"), wanted)?;
    if nic.driver().is_some() {
        write(&nic.path.join("driver/unbind"), &nic.address)?;
    }
    // If the driver refuses the NIC, the caller sees that it is not bound.
    let _ = write(Path::new("/sys/bus/pci/drivers_probe"), &nic.address);
    Ok(())
}
