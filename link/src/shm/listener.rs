//! A listening socket that does not keep its process spinning when descriptors run out.

use std::io;

use super::{Poller, Socket};

pub struct Listener {
    socket: Socket,
    key: u64,
    /// Out of the poller, because a connection waits that cannot be accepted.
    paused: bool,
}

impl Listener {
    /// Has `poller` report `key` when a connection waits on the listening `socket`.
    pub fn new(socket: Socket, poller: &Poller, key: u64) -> io::Result<Self> {
        poller.watch(&socket, key)?;
        Ok(Self { socket, key, paused: false })
    }

    pub fn accept(&mut self, poller: &Poller) -> Option<Socket> {
        self.socket.accept().unwrap_or_else(|_| {
            poller.forget(&self.socket);
            self.paused = true;
            None
        })
    }

    /// Tries again after a failure to accept. To be called now and then.
    pub fn resume(&mut self, poller: &Poller) {
        if self.paused {
            self.paused = poller.watch(&self.socket, self.key).is_err();
        }
    }
}
