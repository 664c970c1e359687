//! Finding the other processes, with no daemon and no file.
//!
//! Each member listens on an abstract socket named after its seat. Such names belong to the network namespace and
//! vanish with their process. The first member makes the [`Directory`], and each later one gets it from an earlier.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::thread;
use std::time::{Duration, Instant};

use rustix::net::SocketAddrUnix;

use super::directory::{Directory, Member, SEATS};
use crate::shm::{Message, PrivateFd, Shared, Socket};

/// The first message of a process that wants the directory.
pub const ASK: &[u8] = b"?";

const TURN_TIMEOUT: Duration = Duration::from_secs(10);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

/// One user's processes in one network namespace.
pub struct Group {
    name: String,
    user: u32,
}

/// What a process gets by joining.
pub struct Membership {
    pub me: Member,
    pub listener: Socket,
    pub directory: Shared<Directory>,
    pub directory_file: PrivateFd,
}

impl Group {
    pub fn new(name: &str) -> Self {
        let user = rustix::process::geteuid().as_raw();
        Self { name: format!("{name}.{user}"), user }
    }

    fn address(&self, suffix: impl std::fmt::Display) -> io::Result<SocketAddrUnix> {
        Ok(SocketAddrUnix::new_abstract_name(format!("{}.{suffix}", self.name).as_bytes())?)
    }

    /// Anyone can bind or dial an abstract name, so both ends of each connection check the other.
    pub fn admits(&self, socket: &Socket) -> bool {
        socket.peer().is_ok_and(|peer| peer.uid == self.user)
    }

    /// Connects to the member in a seat, if there is one.
    pub fn dial(&self, seat: usize) -> io::Result<Option<Socket>> {
        let socket = Socket::new()?;
        match socket.connect(&self.address(seat)?) {
            Ok(()) => Ok(self.admits(&socket).then_some(socket)),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub fn join(&self) -> io::Result<Membership> {
        let _turn = self.await_turn()?;
        let (directory, directory_file) = match self.find_directory()? {
            Some(file) => (Shared::<Directory>::adopt(&file)?, file),
            None => Shared::create(&self.name)?,
        };
        let listener = Socket::new()?;
        for seat in 0..SEATS {
            if bind_unless_taken(&listener, &self.address(seat)?)? {
                // In this order, so that nobody reaches this process under its predecessor's name.
                let me = directory.occupy(seat);
                listener.listen()?;
                return Ok(Membership { me, listener, directory, directory_file });
            }
        }
        Err(io::Error::new(ErrorKind::QuotaExceeded, format!("{SEATS} processes use it already; end some")))
    }

    /// Processes join one at a time, or two might each make a directory.
    fn await_turn(&self) -> io::Result<Socket> {
        let (turn, address, start) = (Socket::new()?, self.address("join")?, Instant::now());
        while !bind_unless_taken(&turn, &address)? {
            if start.elapsed() > TURN_TIMEOUT {
                let cause =
                    format!("a process holds the socket @{}.join; find it with `ss -xap` and end it", self.name);
                return Err(io::Error::new(ErrorKind::TimedOut, cause));
            }
            thread::sleep(Duration::from_millis(1));
        }
        Ok(turn)
    }

    fn find_directory(&self) -> io::Result<Option<PrivateFd>> {
        let mut silent = None;
        for seat in 0..SEATS {
            let member = match self.dial(seat) {
                Ok(Some(member)) => member,
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                _ => continue,
            };
            let pid = member.peer()?.pid;
            match self.borrow_directory(pid).map_or_else(|| ask_for_directory(&member), |file| Ok(Some(file))) {
                Ok(Some(file)) => return Ok(Some(file)),
                Ok(None) => {}
                Err(_) => silent = Some(pid),
            }
        }
        silent.map_or(Ok(None), |pid| {
            Err(io::Error::new(ErrorKind::TimedOut, format!("process {pid} does not answer; resume it or end it")))
        })
    }

    /// Opens a member's descriptor through /proc, which works even while that process is stopped.
    fn borrow_directory(&self, pid: i32) -> Option<PrivateFd> {
        let wanted = format!("/memfd:{} (deleted)", self.name);
        let mut paths = fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten().map(|entry| entry.path());
        let path = paths.find(|path| fs::read_link(path).is_ok_and(|target| target.as_os_str() == &*wanted))?;
        Some(OwnedFd::from(File::options().read(true).write(true).open(path).ok()?).into())
    }
}

/// For a member that /proc does not show, such as one in another container. `None` if it exits instead of answering.
pub fn ask_for_directory(member: &Socket) -> io::Result<Option<PrivateFd>> {
    let (mut files, start) = (Vec::new(), Instant::now());
    // A failure shows as a hang-up below.
    let _ = member.send(ASK, &[]);
    loop {
        match member.receive(&mut [0], Some(&mut files)) {
            Message::Data(_) => return files.pop().map(Some).ok_or(ErrorKind::InvalidData.into()),
            Message::HungUp => return Ok(None),
            Message::Nothing => member.wait(ANSWER_TIMEOUT.checked_sub(start.elapsed()).ok_or(ErrorKind::TimedOut)?),
        }
    }
}

fn bind_unless_taken(socket: &Socket, address: &SocketAddrUnix) -> io::Result<bool> {
    match socket.bind(address) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => Ok(false),
        result => result.map(|()| true),
    }
}
