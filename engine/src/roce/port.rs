//! What the fabrics that have no frames keep alike. Ethernet has the same in [`weft_net`].

use weft_link::OpenError;
use weft_net::Dropped;
use weft_os::Instant;

use super::capture::Capture;
use super::ends::Gids;
use crate::carrier::Cx;

/// The device's port, as one engine sees it.
pub(super) struct Port {
    /// The time of the current turn.
    pub now: Instant,
    /// `weft fault` has taken it down, so every packet is lost.
    pub is_down: bool,
    pub gids: Gids,
    pub capture: Option<Box<Capture>>,
    pub packets_out: u64,
    pub drops: [u64; Dropped::NAMES.len()],
}

impl Port {
    /// Its capture, if the settings ask for one, takes packets of up to `longest` bytes.
    pub fn new(cx: &Cx, longest: usize) -> Result<Self, OpenError> {
        Ok(Self {
            now: Instant(0),
            is_down: false,
            gids: Gids::new(cx),
            capture: Capture::open(&cx.settings, longest)?,
            packets_out: 0,
            drops: Default::default(),
        })
    }

    #[cold]
    pub fn count_drop(&mut self, why: Dropped) {
        self.drops[why as usize] += 1;
    }
}
