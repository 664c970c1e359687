//! The way round a socket that stays full.
//!
//! A packet for a host that does not answer ARP waits for seconds, and takes up its socket's buffer meanwhile. A few such
//! hosts would stop the packets of all others. A spare socket has a buffer of its own. The kernel limits what may wait
//! for each neighbour, and so what the sockets that are left behind can hold.
//!
//! A slow link fills the buffer too. That must go on holding the sender back, or UC and UD would overrun the link's queue.

use std::sync::Arc;
use std::time::Duration;

use rustix::io::Result;
use weft_config::Settings;
use weft_os::Instant;

use super::dialect::Dialect;
use super::socket::Socket;
use crate::kernel::neighbours;

/// When a socket has taken nothing for so long, the kernel is asked whether a neighbour may be the cause.
const LONGEST_STALL: Duration = Duration::from_millis(10);

/// After a "no" it is not asked for so long. Older kernels answer under the lock that guards all their interfaces.
const ANSWER_LIFETIME: Duration = Duration::from_millis(250);

/// After so long on a spare socket, the main one is tried again.
const SPARE_LIFETIME: Duration = Duration::from_secs(1);

/// Chooses the socket that an engine sends on.
pub(super) struct Detour {
    main: Arc<Socket>,
    spare: Option<Spare>,
    /// Since when the socket in use has taken nothing.
    full_since: Option<Instant>,
    /// Until then, a full socket is put down to a slow link.
    slow_until: Instant,
    settings: Arc<Settings>,
    dialect: Dialect,
}

struct Spare {
    socket: Socket,
    expiry: Instant,
}

impl Detour {
    pub fn new(main: Arc<Socket>, settings: Arc<Settings>, dialect: Dialect) -> Self {
        Self { main, spare: None, full_since: None, slow_until: Instant::default(), settings, dialect }
    }

    /// The socket to send on.
    #[inline(always)]
    pub fn socket(&self) -> &Socket {
        self.spare.as_ref().map_or(&self.main, |spare| &spare.socket)
    }

    /// The socket has taken something.
    #[inline(always)]
    pub fn note_progress(&mut self) {
        self.full_since = None;
    }

    /// The socket is full. Returns true if a new one has taken its place.
    #[cold]
    pub fn handle_full(&mut self, now: Instant) -> bool {
        let full_since = *self.full_since.get_or_insert(now);
        if now - full_since < LONGEST_STALL || now < self.slow_until {
            return false;
        }

        // A sandbox may refuse the question. It is better then to lose some UC and UD than to stop every peer.
        if neighbours::is_any_unresolved() == Ok(false) {
            self.slow_until = now + ANSWER_LIFETIME;
            return false;
        }

        // If there is no descriptor to be had, the wait begins again.
        self.full_since = None;
        let Ok(socket) = self.open_spare() else { return false };
        self.spare = Some(Spare { socket, expiry: now + SPARE_LIFETIME });
        true
    }

    fn open_spare(&self) -> Result<Socket> {
        let socket = Socket::new(&self.settings, self.dialect)?;
        socket.prepare_to_send_only()?;
        Ok(socket)
    }

    /// When to call [`Self::expire`].
    pub fn deadline(&self) -> Instant {
        self.spare.as_ref().map_or(Instant::NEVER, |spare| spare.expiry)
    }

    /// Goes back to the main socket if the spare one's time is up, and returns whether it has.
    pub fn expire(&mut self, now: Instant) -> bool {
        self.spare.take_if(|spare| now >= spare.expiry).is_some()
    }
}
