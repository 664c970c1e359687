//! `sendmmsg`, `recvmmsg` and their forms for one message, with the control messages that rustix lacks.
//!
//! They are made through `syscall`, which librspreload does not interpose and which is no cancellation point.

use std::mem::{self, MaybeUninit};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd};

use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_UDP, c_int, c_long, cmsghdr, iovec, mmsghdr};
use rustix::io::{Errno, Result};
use rustix::net::SocketAddrAny;
use rustix::net::addr::{SocketAddrArg, SocketAddrStorage};

/// The most messages in one call, each way.
pub(super) const SEND_BURST: usize = 32;
const RECEIVE_BURST: usize = 8;

/// No message is longer, however many datagrams it holds.
pub(super) const LONGEST_MESSAGE: usize = 1 << 16;

/// All but the bytes of an outgoing datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Target {
    pub source: IpAddr,
    pub destination: SocketAddr,
    /// The index of the interface, or 0 to leave that to the routes.
    pub interface: u32,
    pub traffic_class: u8,
    /// `None` stands for the socket's.
    pub hop_limit: Option<u8>,
}

/// Datagrams for one target, which the kernel cuts apart (`UDP_SEGMENT`).
#[derive(Clone, Copy)]
pub(super) struct Outgoing<'a> {
    pub target: &'a Target,
    pub bytes: &'a [u8],
    /// The size of each datagram. The last may be shorter.
    pub segment: usize,
}

/// What the kernel says of the datagrams in a received message.
#[derive(Clone, Copy, Debug)]
pub(super) struct Origin {
    /// For an error, this is where the quoted datagram was going.
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub traffic_class: u8,
    pub hop_limit: u8,
    /// The size of each datagram. The last may be shorter (`UDP_GRO`).
    pub segment: usize,
    /// How many messages the socket has ever had no room for.
    pub overflows: u32,
    /// It is from the error queue, and says that nobody has the port.
    pub is_refusal: bool,
}

/// Room for all the control messages of one message.
#[repr(C, align(8))]
struct Control([u8; 256]);

const CONTROL_HEADER: usize = size_of::<cmsghdr>();

/// What one message's header points to, beside its bytes.
struct Parts {
    name: MaybeUninit<SocketAddrStorage>,
    vector: iovec,
    control: Control,
}

/// The numbers of a system call for one message, and of its form for several.
struct Call {
    for_one: c_long,
    for_several: c_long,
}

const SEND: Call = Call { for_one: libc::SYS_sendmsg, for_several: libc::SYS_sendmmsg };
const RECEIVE: Call = Call { for_one: libc::SYS_recvmsg, for_several: libc::SYS_recvmmsg };

/// The kernel's view of up to `N` messages. Its pointers are set for each call, and mean nothing between calls.
struct Headers<const N: usize> {
    headers: [mmsghdr; N],
    parts: [Parts; N],
}

// SAFETY: the pointers are not followed outside a call, which borrows all that they point to.
unsafe impl<const N: usize> Send for Headers<N> {}

impl<const N: usize> Headers<N> {
    fn new() -> Box<Self> {
        // SAFETY: it has only integers and raw pointers, which may be zero.
        Box::new(unsafe { mem::zeroed() })
    }

    /// Points a header at its parts, of which the name and the control messages have these sizes.
    #[inline(always)]
    fn point(&mut self, index: usize, bytes: *mut [u8], name_len: u32, control_len: usize) {
        let parts = &mut self.parts[index];
        parts.vector = iovec { iov_base: bytes.cast(), iov_len: bytes.len() };

        let header = &mut self.headers[index].msg_hdr;
        (header.msg_name, header.msg_namelen) = (parts.name.as_mut_ptr().cast(), name_len);
        (header.msg_iov, header.msg_iovlen) = (&raw mut parts.vector, 1);
        (header.msg_control, header.msg_controllen) = (parts.control.0.as_mut_ptr().cast(), control_len as _);
    }

    /// Makes a call with the first `count` headers, at least one, and returns how many messages have passed.
    ///
    /// # Safety
    ///
    /// Those must have been pointed since the last call, at bytes that the call may use.
    #[inline(always)]
    unsafe fn call(&mut self, call: Call, socket: BorrowedFd, count: usize, flags: c_int) -> Result<usize> {
        let (socket, flags) = (c_long::from(socket.as_raw_fd()), c_long::from(flags));
        let headers = self.headers.as_mut_ptr();
        if count > 1 {
            // SAFETY: promised by the caller. There is no timeout.
            return keeping_errno(|| unsafe { libc::syscall(call.for_several, socket, headers, count, flags, 0usize) });
        }

        // The form for one is quicker.
        // SAFETY: promised by the caller. An `mmsghdr` begins with a `msghdr`.
        let len = keeping_errno(|| unsafe { libc::syscall(call.for_one, socket, headers, flags) })?;
        self.headers[0].msg_len = len as u32;
        Ok(1)
    }
}

/// Makes a system call, and leaves the program's `errno` as it was.
#[inline(always)]
pub(super) fn keeping_errno(call: impl FnOnce() -> c_long) -> Result<usize> {
    // SAFETY: the pointer is to this thread's own `errno`.
    unsafe {
        let errno = libc::__errno_location();
        let before = errno.read();
        usize::try_from(call()).map_err(|_| Errno::from_raw_os_error(errno.replace(before)))
    }
}

/// Sends messages.
pub(super) struct Transmitter(Box<Headers<SEND_BURST>>);

impl Transmitter {
    pub fn new() -> Self {
        Self(Headers::new())
    }

    /// Returns how many of the messages the kernel has taken. It fails only for the first.
    #[inline]
    pub fn send<'a>(&mut self, socket: BorrowedFd, messages: impl Iterator<Item = Outgoing<'a>>) -> Result<usize> {
        let mut count = 0;
        for message in messages.take(SEND_BURST) {
            let parts = &mut self.0.parts[count];
            // SAFETY: the storage fits any address.
            let name_len = unsafe { message.target.destination.write_sockaddr(parts.name.as_mut_ptr()) };
            let control_len = write_control(&message, &mut parts.control);

            self.0.point(count, std::ptr::from_ref(message.bytes).cast_mut(), name_len, control_len);
            count += 1;
        }
        if count == 0 {
            return Ok(0);
        }
        // SAFETY: the bytes are borrowed for longer than this, and the kernel only reads them.
        unsafe { self.0.call(SEND, socket, count, 0) }
    }
}

/// Returns the size of what it has written.
#[inline(always)]
fn write_control(&Outgoing { target, bytes, segment }: &Outgoing, control: &mut Control) -> usize {
    let mut len = 0;
    let mut add = |level: c_int, kind: c_int, fields: &[&[u8]]| {
        let start = len;
        len += CONTROL_HEADER;
        for field in fields {
            control.0[len..len + field.len()].copy_from_slice(field);
            len += field.len();
        }
        control.0[start..start + 8].copy_from_slice(&(len - start).to_ne_bytes());
        control.0[start + 8..start + 12].copy_from_slice(&level.to_ne_bytes());
        control.0[start + 12..start + 16].copy_from_slice(&kind.to_ne_bytes());
        len = len.next_multiple_of(size_of::<usize>());
    };

    let interface = target.interface.to_ne_bytes();
    let (level, class_kind, hop_kind) = match target.source {
        IpAddr::V4(source) => {
            add(SOL_IP, libc::IP_PKTINFO, &[&interface, &source.octets(), &[0; 4]]);
            (SOL_IP, libc::IP_TOS, libc::IP_TTL)
        }
        IpAddr::V6(source) => {
            add(SOL_IPV6, libc::IPV6_PKTINFO, &[&source.octets(), &interface]);
            (SOL_IPV6, libc::IPV6_TCLASS, libc::IPV6_HOPLIMIT)
        }
    };

    add(level, class_kind, &[&c_int::from(target.traffic_class).to_ne_bytes()]);
    if let Some(hop_limit) = target.hop_limit {
        add(level, hop_kind, &[&c_int::from(hop_limit).to_ne_bytes()]);
    }
    if bytes.len() > segment {
        add(SOL_UDP, libc::UDP_SEGMENT, &[&(segment as u16).to_ne_bytes()]);
    }
    len
}

/// Which of a socket's queues is read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Queue {
    Datagrams,
    /// ICMP's errors, each with the start of the datagram that has caused it.
    Errors,
}

/// Receives messages.
pub(super) struct Receiver {
    headers: Box<Headers<RECEIVE_BURST>>,
    buffers: Box<[u8]>,
    /// How many messages the next call asks for. After silence that is one, which a look for a second would delay.
    burst: usize,
}

impl Receiver {
    pub fn new() -> Self {
        Self { headers: Headers::new(), buffers: vec![0; RECEIVE_BURST * LONGEST_MESSAGE].into(), burst: 1 }
    }

    /// Gives `take` a burst of the messages that have come to a socket, which has `port`.
    #[inline(always)]
    pub fn receive(
        &mut self,
        socket: BorrowedFd,
        port: u16,
        queue: Queue,
        mut take: impl FnMut(&Origin, &[u8]),
    ) -> Result<()> {
        for (index, buffer) in self.buffers.chunks_exact_mut(LONGEST_MESSAGE).enumerate().take(self.burst) {
            self.headers.point(index, buffer, size_of::<SocketAddrStorage>() as u32, size_of::<Control>());
        }
        let flags = if queue == Queue::Errors { libc::MSG_ERRQUEUE } else { 0 };
        // SAFETY: so many headers are pointed, each at a buffer of its own.
        let result = unsafe { self.headers.call(RECEIVE, socket, self.burst, flags) };
        self.burst = if result.is_ok() { RECEIVE_BURST } else { 1 };
        let count = result?;

        let Headers { headers, parts } = &*self.headers;
        for (index, buffer) in self.buffers.chunks_exact(LONGEST_MESSAGE).enumerate().take(count) {
            let bytes = &buffer[..headers[index].msg_len as usize];
            if let Some(origin) = read_origin(&headers[index], &parts[index], port) {
                take(&origin, bytes);
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn read_origin(header: &mmsghdr, parts: &Parts, port: u16) -> Option<Origin> {
    let name_len = Some(header.msg_hdr.msg_namelen).filter(|&len| len > 0)?;
    // SAFETY: the kernel has written an address of this size.
    let name = SocketAddr::try_from(unsafe { SocketAddrAny::read(parts.name.as_ptr(), name_len) }).ok()?;
    let mut origin = Origin {
        source: SocketAddr::new(name.ip().to_canonical(), name.port()),
        destination: (Ipv4Addr::UNSPECIFIED, port).into(),
        traffic_class: 0,
        hop_limit: 0,
        segment: LONGEST_MESSAGE,
        overflows: 0,
        is_refusal: false,
    };

    let number = |bytes: &[u8]| bytes.first_chunk().map(|bytes| c_int::from_ne_bytes(*bytes));
    let mut rest = parts.control.0.get(..header.msg_hdr.msg_controllen as _)?;
    while let Some(len) = rest.first_chunk().map(|len| usize::from_ne_bytes(*len)) {
        let data = rest.get(CONTROL_HEADER..len)?;
        match (number(&rest[8..])?, number(&rest[12..])?) {
            (SOL_IP, libc::IP_PKTINFO) => origin.destination.set_ip((*data.last_chunk::<4>()?).into()),
            (SOL_IPV6, libc::IPV6_PKTINFO) => {
                origin.destination.set_ip(Ipv6Addr::from(*data.first_chunk::<16>()?).to_canonical());
            }
            (SOL_IP, libc::IP_TOS) => origin.traffic_class = *data.first()?,
            (SOL_IPV6, libc::IPV6_TCLASS) => origin.traffic_class = number(data)? as u8,
            (SOL_IP, libc::IP_TTL) | (SOL_IPV6, libc::IPV6_HOPLIMIT) => origin.hop_limit = number(data)? as u8,
            (SOL_UDP, libc::UDP_GRO) => origin.segment = number(data)?.max(1) as usize,
            (SOL_SOCKET, libc::SO_RXQ_OVFL) => origin.overflows = number(data)? as u32,
            (SOL_IP, libc::IP_RECVERR) | (SOL_IPV6, libc::IPV6_RECVERR) => {
                origin.is_refusal = number(data)? == libc::ECONNREFUSED;
            }
            _ => {}
        }
        rest = rest.get(len.next_multiple_of(size_of::<usize>())..).unwrap_or_default();
    }
    Some(origin)
}
