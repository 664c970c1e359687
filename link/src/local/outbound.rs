//! The rings on which this member sends, one for each process that it has had a frame for, itself included.

use std::io;
use std::os::fd::AsFd;

use super::directory::{Directory, Member, PORTS, SEATS};
use super::{POOL_SHAPE, Watched};
use crate::shm::{Poller, Pool, PrivateFd, Sender, Shared, Socket};
use crate::{Frame, Outgoing};

struct Peer {
    member: Member,
    socket: Socket,
    sender: Sender,
}

pub struct Outbound {
    me: Member,
    pool: Pool,
    pool_file: PrivateFd,
    /// By seat.
    peers: Vec<Option<Box<Peer>>>,
    /// The seats of the peers that hold buffers, each once.
    holding: Vec<usize>,
    /// The seats of the peers that got frames since the last [`Outbound::notify`].
    unnotified: Vec<usize>,
    /// For each port, the member that last got a frame for it. The directory forgets a dead holder too soon.
    last_holder: Box<[u32]>,
    /// Peers that have gone, and that the engine has not been told of.
    pub departed: Vec<Member>,
}

impl Outbound {
    pub fn new(me: Member) -> io::Result<Self> {
        let (pool, pool_file) = Pool::create(POOL_SHAPE)?;
        Ok(Self {
            me,
            pool,
            pool_file,
            peers: std::iter::repeat_with(|| None).take(SEATS).collect(),
            holding: Vec::new(),
            unnotified: Vec::new(),
            last_holder: vec![Member::NOBODY.0; PORTS].into(),
            departed: Vec::new(),
        })
    }

    pub fn allocate(&mut self, frames: &mut Vec<Frame>, count: usize) {
        self.holding.retain(|&seat| {
            self.peers[seat].as_mut().is_some_and(|peer| {
                peer.sender.reclaim(&mut self.pool);
                peer.sender.outstanding() > 0
            })
        });
        self.pool.allocate(frames, count);
    }

    pub fn release(&mut self, frames: &mut Vec<Frame>) {
        frames.drain(..).for_each(|frame| self.pool.release(frame));
    }

    #[inline]
    pub fn reaches(&self, member: Member) -> bool {
        self.peers[member.seat()].as_ref().is_some_and(|peer| peer.member == member)
    }

    /// Offers a new ring on `socket`. Frames can follow at once, before the peer has looked.
    pub fn add(&mut self, member: Member, socket: Socket, poller: &Poller) -> io::Result<()> {
        self.remove(member.seat(), poller);
        let (ring, ring_file) = Shared::create("weft-ring")?;
        socket.send(&self.me.0.to_ne_bytes(), &[ring_file.as_fd(), self.pool_file.as_fd()])?;
        poller.watch(&socket, Watched::Seat(member.seat()).into())?;
        self.peers[member.seat()] = Some(Box::new(Peer { member, socket, sender: Sender::new(ring) }));
        Ok(())
    }

    /// Lets go of the peer in a seat if it has gone.
    pub fn check(&mut self, seat: usize, poller: &Poller) {
        if self.peers[seat].as_ref().is_some_and(|peer| !peer.socket.is_alive()) {
            self.remove(seat, poller);
        }
    }

    fn remove(&mut self, seat: usize, poller: &Poller) {
        if let Some(peer) = self.peers[seat].take() {
            poller.forget(&peer.socket);
            peer.sender.close(&mut self.pool);
            self.holding.retain(|&holder| holder != seat);
            self.departed.push(peer.member);
            // The hang-up no longer shows on the doorbell, and a sleeping thread may have missed it.
            self.peers[self.me.seat()].iter().for_each(|myself| myself.socket.wake());
        }
    }

    /// Queues a frame for a member that this one [`Outbound::reaches`].
    ///
    /// A peer may hold as many buffers as remain free, so those that have stopped reading never get them all. Past
    /// that its frames are dropped, because waiting would hold up the frames for everyone else.
    #[inline]
    pub fn send(&mut self, member: Member, port: u16, frame: &Outgoing) {
        let seat = member.seat();
        let Some(peer) = &mut self.peers[seat] else { return };
        self.last_holder[usize::from(port)] = member.0;
        let held = peer.sender.outstanding();
        if held >= self.pool.available() || !peer.sender.send(&mut self.pool, frame.token(), frame.bytes().len(), true)
        {
            return;
        }
        if held == 0 {
            self.holding.push(seat);
        }
        if self.unnotified.last() != Some(&seat) {
            self.unnotified.push(seat);
        }
    }

    /// Ends a burst: tells the peers that were not polling, and wakes those that sleep.
    #[inline]
    pub fn notify(&mut self, directory: &Directory) {
        for peer in self.unnotified.drain(..).filter_map(|seat| self.peers[seat].as_ref()) {
            if peer.sender.take_bell() && directory.mailbox(peer.member).post() {
                peer.socket.wake();
            }
        }
    }

    /// The ports of a departed member that this one has sent to.
    pub fn ports_of(&self, member: Member) -> Vec<u16> {
        (0..=u16::MAX).zip(&self.last_holder).filter(|&(_, &holder)| holder == member.0).map(|(port, _)| port).collect()
    }
}
