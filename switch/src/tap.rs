//! The kernel's share of the port: an interface with the port's addresses, which vanishes with the switch.

use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::process::{Command, Stdio};

use weft_net::Interface;
use weft_wire::ethernet;

use crate::error::context;

/// The size of an Ethernet header without a VLAN tag.
const UNTAGGED: usize = 14;
/// The size of a tag.
const TAG: usize = 4;

/// An open TAP interface.
pub struct Tap {
    file: File,
    /// The kernel sees this VLAN's frames alone, untagged.
    vlan: Option<u16>,
    /// The poller has reported it, and no read has come up empty since.
    pub is_readable: bool,
}

impl Tap {
    /// Makes the interface, and gives it the port's addresses and gateways.
    pub fn create(name: &str, interface: &Interface) -> io::Result<Self> {
        let file = open(name).map_err(|error| {
            let cure = match error.kind() {
                io::ErrorKind::NotFound => "run `modprobe tun`, or pass /dev/net/tun into the container",
                _ => "run as root or with CAP_NET_ADMIN, and give --tap a short name that is not in use",
            };
            context(format_args!("cannot make interface {name}"), cure)(error)
        })?;

        let mac = interface.mac.0.map(|byte| format!("{byte:02x}")).join(":");
        ip(&format!("link set {name} address {mac} mtu {} up", interface.mtu))?;
        for net in &interface.addresses {
            // The switch would answer the kernel's own search for a duplicate.
            let flags = if net.addr().is_ipv6() { " nodad" } else { "" };
            ip(&format!("address add {net} dev {name}{flags}"))?;
        }
        for gateway in &interface.gateways {
            // Behind any default route that the host has already.
            ip(&format!("route append default via {gateway} dev {name} metric 2048"))?;
        }
        Ok(Self { file, vlan: interface.vlan, is_readable: false })
    }

    /// Hands a frame to the kernel, unless it is for another VLAN.
    pub fn write(&self, frame: &[u8]) {
        let Ok((outer, packet)) = ethernet::Header::parse(frame) else { return };
        if outer.vlan == self.vlan {
            let mut header = [0; UNTAGGED];
            ethernet::Header { vlan: None, ..outer }.write(&mut header);
            // An interface that is down drops frames, as a NIC would.
            let _ = (&self.file).write_vectored(&[IoSlice::new(&header), IoSlice::new(packet)]);
        }
    }

    /// Takes one of the kernel's frames and tags it. Returns its size.
    pub fn read(&mut self, frame: &mut [u8]) -> Option<usize> {
        let gap = if self.vlan.is_some() { TAG } else { 0 };
        let Ok(len) = rustix::io::read(&self.file, &mut frame[gap..]) else {
            self.is_readable = false;
            return None;
        };

        if gap > 0 {
            let (outer, _) = ethernet::Header::parse(frame.get(gap..gap + len)?).ok()?;
            if outer.vlan.is_some() {
                return None;
            }
            ethernet::Header { vlan: self.vlan, ..outer }.write(frame);
        }
        Some(gap + len).filter(|&len| len <= frame.len())
    }
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

fn open(name: &str) -> io::Result<File> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    if !(1..libc::IFNAMSIZ).contains(&name.len()) || !name.bytes().all(is_plain) {
        return Err(io::ErrorKind::InvalidInput.into());
    }

    let file = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")?;
    // SAFETY: zero is a valid request, and the kernel stays within it.
    let status = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        for (to, byte) in request.ifr_name.iter_mut().zip(name.bytes()) {
            *to = byte as _;
        }
        request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_TUN_EXCL) as _;
        libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request)
    };
    if status == 0 { Ok(file) } else { Err(io::Error::last_os_error()) }
}

/// Runs the `ip` command with these arguments, which are split at spaces.
fn ip(words: &str) -> io::Result<()> {
    let output = Command::new("ip").args(words.split(' ')).stdin(Stdio::null()).output();
    let output = output.map_err(context("cannot run `ip`", "install iproute2"))?;
    if output.status.success() {
        return Ok(());
    }

    let complaint = String::from_utf8_lossy(&output.stderr);
    Err(io::Error::other(format!("`ip {words}`: {}", complaint.trim())))
}
