//! One UDP socket for both IPv4 and IPv6, on all of the host's addresses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering::Relaxed};

use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_UDP, c_int, c_long};
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketType, sockopt};
use weft_config::{Offloads, Settings};
use weft_os::PrivateFd;

use super::dialect::Dialect;
use super::message::keeping_errno;
use crate::kernel::host;

/// What is asked for each of a socket's buffers. The kernel grants twice this, or twice `net.core.rmem_max`.
const BUFFER_SIZE: usize = 4 << 20;

/// A socket that does not block. Several engines may send on it.
pub(super) struct Socket {
    fd: PrivateFd,
    /// False on a kernel that has no IPv6.
    has_ipv6: bool,
    /// It is 0 until the socket is bound.
    port: AtomicU16,
    /// The kernel cuts a message into datagrams.
    pub segments: bool,
    /// A call has failed, so the error queue may hold something.
    may_have_errors: AtomicBool,
}

impl Socket {
    pub fn new(settings: &Settings, dialect: Dialect) -> Result<Self> {
        let open = |family| host::socket(family, SocketType::DGRAM);
        let (fd, has_ipv6) = match open(AddressFamily::INET6) {
            Err(Errno::AFNOSUPPORT) => (open(AddressFamily::INET)?, false),
            fd => (fd?, true),
        };
        let mut socket = Self { fd, has_ipv6, port: 0.into(), segments: false, may_have_errors: false.into() };

        socket.set(SOL_IP, libc::IP_PKTINFO, 1)?;
        if has_ipv6 {
            socket.set(SOL_IPV6, libc::IPV6_V6ONLY, 0)?;
            socket.set(SOL_IPV6, libc::IPV6_RECVPKTINFO, 1)?;
        }
        socket.set_if_known(libc::IP_RECVTOS, libc::IPV6_RECVTCLASS, 1);
        socket.set_if_known(libc::IP_RECVTTL, libc::IPV6_RECVHOPLIMIT, 1);
        socket.set_if_known(libc::IP_TTL, libc::IPV6_UNICAST_HOPS, settings.ttl.into());
        socket.set_if_known(libc::IP_MULTICAST_ALL, libc::IPV6_MULTICAST_ALL, 0);
        sockopt::set_socket_recv_buffer_size(&socket, BUFFER_SIZE)?;

        match dialect {
            Dialect::Slots if settings.offloads == Offloads::Off => {}
            Dialect::Slots => {
                socket.segments = socket.set(SOL_UDP, libc::UDP_SEGMENT, 0).is_ok();
                let _ = socket.set(SOL_UDP, libc::UDP_GRO, 1);
            }
            Dialect::Standard => {
                // Linux then gives each IPv4 datagram the identification 0, which the ICRC covers. It would number
                // the datagrams that it cuts from one message.
                socket.set_if_known(libc::IP_MTU_DISCOVER, libc::IPV6_MTU_DISCOVER, libc::IP_PMTUDISC_DO);
                // rxe and adapters leave UDP's checksum out.
                let _ = socket.set(SOL_UDP, libc::UDP_NO_CHECK6_RX, 1);
            }
        }
        Ok(socket)
    }

    /// Readies it for sending, and for hearing what has become of that.
    pub fn prepare_to_send(&self) -> Result<()> {
        self.set_if_known(libc::IP_RECVERR, libc::IPV6_RECVERR, 1);
        let _ = self.set(SOL_SOCKET, libc::SO_RXQ_OVFL, 1);
        sockopt::set_socket_send_buffer_size(self, BUFFER_SIZE)
    }

    /// Readies one that nobody will read. It takes any port, and holds as little as it can of what comes there.
    /// It too needs `IP_RECVERR`, or a send would not report a full queue at the interface.
    pub fn prepare_to_send_only(&self) -> Result<()> {
        sockopt::set_socket_recv_buffer_size(self, 0)?;
        self.prepare_to_send()?;
        self.bind(0)
    }

    /// With 0, the kernel chooses the port.
    pub fn bind(&self, port: u16) -> Result<()> {
        let anywhere: IpAddr = if self.has_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        rustix::net::bind(self, &SocketAddr::new(anywhere, port))?;

        let bound = SocketAddr::try_from(rustix::net::getsockname(self)?)?;
        self.port.store(bound.port(), Relaxed);
        Ok(())
    }

    #[inline(always)]
    pub fn port(&self) -> u16 {
        self.port.load(Relaxed)
    }

    /// Joins a multicast group on the interface with this index.
    pub fn join(&self, group: IpAddr, interface: u32) -> Result<()> {
        match group {
            IpAddr::V4(group) => {
                sockopt::set_ip_add_membership_with_ifindex(self, &group, &Ipv4Addr::UNSPECIFIED, interface)
            }
            IpAddr::V6(group) => sockopt::set_ipv6_add_membership(self, &group, interface),
        }
    }

    /// Each of the host's addresses, with the index of its interface.
    pub fn interfaces(&self) -> impl Iterator<Item = (IpAddr, u32)> {
        let index_of = move |name: &str| rustix::net::netdevice::name_to_index(self, name).ok();
        let addresses = weft_local::interface_addresses().into_iter();
        addresses.filter_map(move |(name, net)| Some((net.addr(), index_of(&name)?)))
    }

    /// Notes that the error queue is worth reading.
    #[cold]
    pub fn note_error(&self) {
        self.may_have_errors.store(true, Relaxed);
    }

    /// Whether it is. That is said once.
    #[inline(always)]
    pub fn take_error_note(&self) -> bool {
        self.may_have_errors.load(Relaxed) && self.may_have_errors.swap(false, Relaxed)
    }

    /// Sets an option for each version of IP. An old kernel, or a sandbox's, may lack it.
    fn set_if_known(&self, for_ipv4: c_int, for_ipv6: c_int, value: c_int) {
        let _ = self.set(SOL_IP, for_ipv4, value);
        let _ = self.set(SOL_IPV6, for_ipv6, value);
    }

    fn set(&self, level: c_int, option: c_int, value: c_int) -> Result<()> {
        let [fd, level, option] = [self.as_fd().as_raw_fd(), level, option].map(c_long::from);
        // SAFETY: the value has the size that is given.
        let set =
            || unsafe { libc::syscall(libc::SYS_setsockopt, fd, level, option, &raw const value, size_of::<c_int>()) };
        keeping_errno(set).map(drop)
    }
}

impl AsFd for Socket {
    #[inline(always)]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
