//! A pcap file that is whole after every burst, and that several processes can add to.

use std::fs::{File, TryLockError};
use std::io::{self, Seek, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::OpenError;

/// The magic number for nanosecond stamps, version 2.4, two unused words, the snap length and the Ethernet link type.
const HEADER: [u32; 6] = [0xa1b2_3c4d, 4 << 16 | 2, 0, 0, 1 << 18, 1];

pub struct PcapFile {
    path: PathBuf,
    /// `None` once a write has failed.
    pub(super) file: Option<File>,
    burst: Vec<u8>,
}

impl PcapFile {
    pub fn open(pattern: &Path) -> Result<Self, OpenError> {
        let pid = std::process::id().to_string();
        let path = pattern.to_str().map_or_else(|| pattern.into(), |text| PathBuf::from(text.replace("%p", &pid)));
        let file = start_or_join(&path).map_err(|error| OpenError {
            errno: error.raw_os_error().unwrap_or(libc::EINVAL),
            message: format!("cannot capture to {}: {error}; give --capture a file that you can write", path.display()),
        })?;
        Ok(Self { path, file: Some(file), burst: Vec::new() })
    }

    /// Adds a frame to the burst and returns the copy, unless the capture has stopped.
    pub fn record(&mut self, frame: &[u8]) -> Option<&mut [u8]> {
        self.file.as_ref()?;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let len = frame.len() as u32;
        self.burst.extend([now.as_secs() as u32, now.subsec_nanos(), len, len].map(u32::to_le_bytes).as_flattened());
        let start = self.burst.len();
        self.burst.extend_from_slice(frame);
        Some(&mut self.burst[start..])
    }

    pub fn flush(&mut self) {
        if !self.burst.is_empty()
            && let Some(file) = &mut self.file
            && let Err(error) = append(file, &self.burst)
        {
            tracing::error!("the capture to {} has stopped: {error}; traffic goes on", self.path.display());
            self.file = None;
        }
        self.burst.clear();
    }
}

/// Every writer holds a shared lock, so one that can get the exclusive lock is the first.
fn start_or_join(path: &Path) -> io::Result<File> {
    // A capture holds the program's data, so it is private. Opening a pipe would block without O_NONBLOCK.
    let mut file = File::options().append(true).create(true).mode(0o600).custom_flags(libc::O_NONBLOCK).open(path)?;
    if !file.metadata()?.is_file() {
        // A pipe could stall the engine, or kill the program with SIGPIPE.
        return Err(io::Error::other("not a regular file"));
    }
    match file.try_lock() {
        Ok(()) => {
            file.set_len(0)?;
            append(&mut file, HEADER.map(u32::to_le_bytes).as_flattened())?;
        }
        Err(TryLockError::WouldBlock) => {}
        Err(TryLockError::Error(error)) => return Err(error),
    }
    file.lock_shared()?;
    Ok(file)
}

/// Appends all of `bytes` or none, in one call so that nothing of another writer's lands among them.
fn append(file: &mut File, bytes: &[u8]) -> io::Result<()> {
    let written = file.write(bytes)?;
    if written == bytes.len() {
        return Ok(());
    }
    let start = file.stream_position()? - written as u64;
    file.set_len(start)?;
    Err(io::Error::other("there is no room for more"))
}
