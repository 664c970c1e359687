//! `weft run --plugin`: makes the stock libibverbs find weft0 and load weft as its provider.
//!
//! libibverbs wants the device in sysfs, and a character device of the same number in /dev/infiniband. The program
//! gets both in a mount namespace of its own.

use std::fs::{self, File};
use std::net::IpAddr;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::mount::{self, MountFlags, MountPropagationFlags};
use rustix::process::{getegid, geteuid};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use weft_wire::ip::as_v6;

use crate::library;

const SUFFIX: &str = "-rdmav34.so";
const SYSFS: &str = "/dev/infiniband/.sysfs";
/// It refuses every write and ioctl, so whatever libibverbs would ask of the kernel fails cleanly.
const STAND_IN: (&str, &str) = ("/dev/full", "1:7");

pub fn prepare(command: &mut Command, guid: u64, addresses: &[IpAddr]) -> Result<()> {
    ensure!(
        !Path::new("/sys/class/infiniband").exists(),
        "libibverbs asks the kernel for its devices where ib_core is loaded, and would miss the plug-in; leave out --plugin"
    );
    let library = library::find(&format!("libweft{SUFFIX}"))?;
    enter_namespace().context("--plugin needs a mount namespace; allow user namespaces, or run as root")?;
    add_directory_to_dev()
        .and_then(|()| describe_device(guid, addresses))
        .context("cannot make /dev/infiniband for --plugin")?;
    // libibverbs splits the variable at several characters, but also looks on the loader's path.
    library::search_first(command, library.parent().unwrap_or(&library))?;
    command.env("RDMAV_DRIVERS", "weft").env("SYSFS_PATH", SYSFS);
    Ok(())
}

fn enter_namespace() -> Result<()> {
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    // SAFETY: neither flag touches the table of descriptors.
    if unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.is_err() {
        // SAFETY: as above.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::NEWUSER)? };
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
        fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
    }
    Ok(mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
}

/// Covers /dev with a copy that can be written, since the real one is the whole host's.
fn add_directory_to_dev() -> Result<()> {
    use std::os::fd::AsRawFd;
    let real = File::open("/dev")?;
    mount::mount("weft", "/dev", "tmpfs", MountFlags::NOSUID, c"mode=755")?;
    for entry in fs::read_dir(format!("/proc/self/fd/{}", real.as_raw_fd()))? {
        let entry = entry?;
        let (kind, copy) = (entry.file_type()?, Path::new("/dev").join(entry.file_name()));
        if entry.file_name() == "ptmx" {
            // A mounted copy would look for `pts` beside the original.
            symlink("pts/ptmx", copy)?;
        } else if kind.is_symlink() {
            symlink(fs::read_link(entry.path())?, copy)?;
        } else if entry.file_name() != "infiniband" {
            if kind.is_dir() { fs::create_dir(&copy) } else { fs::write(&copy, "") }?;
            mount::mount_bind_recursive(entry.path(), copy)?;
        }
    }
    Ok(())
}

fn describe_device(guid: u64, addresses: &[IpAddr]) -> Result<()> {
    let put = |path: &str, text: &str| {
        let path = Path::new(SYSFS).join("class").join(path);
        fs::create_dir_all(path.parent().unwrap_or(&path)).and_then(|()| fs::write(path, format!("{text}\n")))
    };
    put("infiniband_verbs/abi_version", "6")?;
    put("infiniband_verbs/uverbs0/abi_version", "1")?;
    put("infiniband_verbs/uverbs0/ibdev", "weft0")?;
    put("infiniband_verbs/uverbs0/dev", STAND_IN.1)?;
    put("infiniband/weft0/node_type", "4: RNIC")?;
    put(
        "infiniband/weft0/node_guid",
        &[48, 32, 16, 0].map(|shift| format!("{:04x}", (guid >> shift) as u16)).join(":"),
    )?;
    put("infiniband/weft0/ports/1/pkeys/0", "0xffff")?;
    // The table's last entry is empty.
    for (index, address) in addresses.iter().chain(&[IpAddr::from([0; 16])]).enumerate() {
        let gid = as_v6(*address).segments().map(|word| format!("{word:04x}")).join(":");
        put(&format!("infiniband/weft0/ports/1/gids/{index}"), &gid)?;
    }
    fs::write("/dev/infiniband/uverbs0", "")?;
    Ok(mount::mount_bind(STAND_IN.0, "/dev/infiniband/uverbs0")?)
}
