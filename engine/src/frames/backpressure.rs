//! While too much received data waits, every connection offers only a small window.

use super::stack::Stack;

impl Stack {
    /// Shrinks or restores the windows, after the amount of held data has changed.
    pub fn adjust_windows(&mut self) {
        let are_small = self.tcp.offers_small_windows;
        if self.iwarp.held.wants_small_windows(are_small) != are_small {
            self.tcp.offers_small_windows = !are_small;
            self.announce_windows();
        }
    }

    /// Idle connections are told too, as each could otherwise send a whole window at any time.
    #[cold]
    fn announce_windows(&mut self) {
        if self.tcp.offers_small_windows {
            tracing::warn!("many Sends wait for receives, so all connections are slowed until those are posted");
        }

        for id in self.sessions.ids() {
            self.sessions[id.index()].tcp.announce_window(self.tcp.net.now);
            self.schedule(id.index());
        }
    }
}
