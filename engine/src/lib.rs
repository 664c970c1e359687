//! One core's loop, which joins TCP, MPA and RDMAP on a link, with its timers, settings and counters.

pub mod settings;

pub use settings::Settings;
