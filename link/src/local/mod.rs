//! The `local` link: one user's processes in one network namespace, joined pair by pair through shared memory.
//!
//! A shared directory says who holds each TCP port. The first frame for a process sets up a ring to it, and the
//! receiver then reads frames where the sender built them.

mod addresses;
mod directory;
mod group;
mod inbound;
mod outbound;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};

pub use addresses::{addresses, interface_addresses};
use directory::{Directory, Member, SEATS};
use group::{ASK, Group, Membership};
use inbound::Inbound;
use outbound::Outbound;

use crate::shm::{Listener, Mapping, Message, Poller, PoolShape, PrivateFd, RING_SLOTS, Receiver, Shared, Socket};
use crate::{Frame, Incoming, Instant, Link, LinkEvent, LinkInfo, OpenError, Outgoing, Sharing};

/// Ends in the version of everything that members share, so that builds that differ never meet.
const GROUP: &str = "weft-local-1";

/// 16 KiB of payload and its headers: large enough to hide a frame's fixed cost, and small enough for the L1 cache.
const MTU: u16 = 16 * 1024 + 256;

const POOL_SHAPE: PoolShape = PoolShape::new(2 * RING_SLOTS, MTU);

/// Joins the other processes of this user in this network namespace.
pub fn open() -> Result<Box<dyn Link>, OpenError> {
    match Local::open(GROUP) {
        Ok(link) => Ok(Box::new(link)),
        Err(error) => Err(match error.raw_os_error() {
            Some(errno) => OpenError {
                errno,
                message: format!(
                    "the local link cannot start: {error}; check `ulimit -n`, `ulimit -v` and any sandbox"
                ),
            },
            None => OpenError { errno: libc::EBUSY, message: format!("the local link cannot start: {error}") },
        }),
    }
}

/// What a key in the poller stands for.
enum Watched {
    /// The socket of the ring to the member in this seat.
    Seat(usize),
    Listener,
    /// A socket that another process dialled.
    Caller(u64),
}

impl From<Watched> for u64 {
    fn from(watched: Watched) -> Self {
        match watched {
            Watched::Seat(seat) => seat as u64,
            Watched::Listener => SEATS as u64,
            Watched::Caller(number) => SEATS as u64 + 1 + number,
        }
    }
}

impl From<u64> for Watched {
    fn from(key: u64) -> Self {
        match key.checked_sub(SEATS as u64) {
            None => Self::Seat(key as usize),
            Some(0) => Self::Listener,
            Some(past) => Self::Caller(past - 1),
        }
    }
}

struct Caller {
    socket: Socket,
    /// It has sent its ring. All that it sends afterwards is wake-ups.
    introduced: bool,
}

struct Local {
    info: LinkInfo,
    group: Group,
    me: Member,
    directory: Shared<Directory>,
    directory_file: PrivateFd,
    poller: Poller,
    listener: Listener,
    callers: HashMap<u64, Caller>,
    calls: u64,
    inbound: Inbound,
    outbound: Outbound,
}

impl Local {
    fn open(group: &str) -> io::Result<Self> {
        let info = LinkInfo {
            mac: *b"\x02weft\0",
            mtu: MTU,
            addresses: addresses(),
            routing: Default::default(),
            sharing: Sharing::Host,
            // Short of a ring, so that a full window and its acknowledgements always fit.
            buffers: RING_SLOTS * 3 / 4,
            checksums_ipv4: true,
            checksums_ipv6: true,
        };
        let (group, poller) = (Group::new(group), Poller::new()?);
        let Membership { me, listener, directory, directory_file } = group.join()?;
        let listener = Listener::new(listener, &poller, Watched::Listener.into())?;
        let (callers, inbound, outbound) = (HashMap::new(), Inbound::default(), Outbound::new(me)?);
        let mut link =
            Self { info, group, me, directory, directory_file, poller, listener, callers, calls: 0, inbound, outbound };
        link.reach(me)?;
        link.accept_callers();
        Ok(link)
    }

    /// Makes sure of a ring to a member. False if it has gone.
    #[cold]
    fn reach(&mut self, member: Member) -> io::Result<bool> {
        if self.outbound.reaches(member) {
            return Ok(true);
        }
        // The seat is checked after dialling, because it can change hands meanwhile.
        let Some(socket) = self.group.dial(member.seat())?.filter(|_| self.directory.is_seated(member)) else {
            return Ok(false);
        };
        match self.outbound.add(member, socket, &self.poller) {
            Err(error) if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => Ok(false),
            result => result.map(|()| true),
        }
    }

    /// Who gets the segments for a port. Those that nobody else can take come back, for the engine to refuse.
    #[inline]
    fn destination(&mut self, port: u16) -> Member {
        let holder = self.directory.holder(port);
        if self.outbound.reaches(holder) {
            return holder;
        }
        if holder != Member::NOBODY {
            match self.reach(holder) {
                Ok(true) => return holder,
                Ok(false) => _ = self.directory.hand_over(port, holder, Member::NOBODY),
                Err(error) => tracing::warn!("cannot reach the process that holds port {port}: {error}"),
            }
        }
        self.me
    }

    fn accept_callers(&mut self) {
        // Bounded, because any user can dial.
        for _ in 0..SEATS {
            let Some(socket) = self.listener.accept(&self.poller) else { break };
            let number = self.calls;
            self.calls += 1;
            if self.group.admits(&socket) && self.poller.watch(&socket, Watched::Caller(number).into()).is_ok() {
                self.callers.insert(number, Caller { socket, introduced: false });
                self.hear_caller(number);
            }
        }
    }

    fn hear_caller(&mut self, number: u64) {
        let Some(caller) = self.callers.get_mut(&number) else { return };
        let mut files = Vec::new();
        let stays = match caller.socket.receive(&mut [0; 8], (!caller.introduced).then_some(&mut files)) {
            Message::Nothing => true,
            Message::HungUp => false,
            Message::Data(_) if caller.introduced => true,
            Message::Data(ASK) => caller.socket.send(ASK, &[self.directory_file.as_fd()]).is_ok(),
            Message::Data(introduction) => {
                match adopt_ring(introduction, &files) {
                    Ok((member, receiver)) => {
                        self.inbound.add(member, number, receiver);
                        caller.introduced = true;
                    }
                    Err(error) => tracing::warn!("cannot take a ring from another process: {error}"),
                }
                caller.introduced
            }
        };
        if !stays {
            self.poller.forget(&caller.socket);
            self.callers.remove(&number);
            self.inbound.close(number);
        }
    }
}

fn adopt_ring(introduction: &[u8], files: &[PrivateFd]) -> io::Result<(Member, Receiver)> {
    let (Ok(member), [ring, pool]) = (introduction.try_into(), files) else {
        return Err(io::Error::other("its descriptors did not arrive; check `ulimit -n`"));
    };
    let pool = Mapping::adopt(pool, POOL_SHAPE.bytes(), false)?;
    Ok((Member(u32::from_ne_bytes(member)), Receiver::new(Shared::adopt(ring)?, pool, POOL_SHAPE)))
}

/// The destination port of a frame that this process's engine built, if it is a TCP segment.
#[inline]
fn destination_port(frame: &[u8]) -> Option<u16> {
    const TCP: u8 = libc::IPPROTO_TCP as u8;
    let tcp = match *frame.get(12..24)? {
        [0x08, 0x00, version_and_len, .., TCP] => 14 + 4 * usize::from(version_and_len & 0xf),
        [0x86, 0xdd, .., TCP, _, _, _] => 14 + 40,
        _ => return None,
    };
    Some(u16::from_be_bytes(*frame.get(tcp + 2..)?.first_chunk()?))
}

impl Link for Local {
    fn info(&self) -> &LinkInfo {
        &self.info
    }

    fn allocate(&mut self, frames: &mut Vec<Frame>, count: usize) {
        self.outbound.allocate(frames, count);
    }

    fn release(&mut self, frames: &mut Vec<Frame>) {
        self.outbound.release(frames);
    }

    fn transmit(&mut self, frames: &[Outgoing]) -> usize {
        for frame in frames {
            if let Some(port) = destination_port(frame.bytes()) {
                let member = self.destination(port);
                self.outbound.send(member, port, frame);
            }
        }
        self.outbound.notify(&self.directory);
        frames.len()
    }

    fn receive(&mut self) -> &[Incoming] {
        self.inbound.receive(self.directory.mailbox(self.me))
    }

    fn poll_event(&mut self, _now: Instant) -> Option<LinkEvent> {
        self.listener.resume(&self.poller);
        self.inbound.park_idle();
        // A process's last frames, which may acknowledge work, come before the news of its end.
        while let Some(index) = self.outbound.departed.iter().position(|&gone| !self.inbound.has_frames_from(gone)) {
            let gone = self.outbound.departed.swap_remove(index);
            let ports = self.outbound.ports_of(gone);
            if !ports.is_empty() {
                return Some(LinkEvent::PortsGone(ports));
            }
        }
        None
    }

    fn doorbell(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.as_fd())
    }

    fn arm_doorbell(&mut self) -> bool {
        self.outbound.departed.is_empty() && self.inbound.park_all() && self.directory.mailbox(self.me).arm()
    }

    fn answer_doorbell(&mut self) {
        for key in self.poller.ready() {
            match key.into() {
                Watched::Seat(seat) => self.outbound.check(seat, &self.poller),
                Watched::Listener => self.accept_callers(),
                Watched::Caller(number) => self.hear_caller(number),
            }
        }
    }

    fn claim_port(&mut self, port: u16) -> io::Result<()> {
        loop {
            let holder = self.directory.holder(port);
            if holder != Member::NOBODY {
                self.outbound.check(holder.seat(), &self.poller);
                if self.reach(holder).unwrap_or(true) {
                    return Err(io::Error::from_raw_os_error(libc::EADDRINUSE));
                }
            }
            if self.directory.hand_over(port, holder, self.me) {
                return Ok(());
            }
        }
    }

    fn release_port(&mut self, port: u16) {
        self.directory.hand_over(port, self.me, Member::NOBODY);
    }
}
