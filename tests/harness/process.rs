//! Commands, started and watched.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::isolation::is_inside;

/// How long any one wait may take. It is long because the machine may be busy; it only ends a hang.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

/// Holds a file for each process: its command on one line, then its stdout and stderr.
pub(crate) const LOGS: &str = ".logs";

/// Runs a line that must succeed.
#[track_caller]
pub fn sh(line: &str) -> Output {
    spawn(line).succeed()
}

/// Starts a line. Begin it with `exec` if [`Process::pid`] is to be the program's and not the shell's.
pub fn spawn(line: &str) -> Process {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    assert!(is_inside(), "run commands inside `isolated`");
    let log = format!("{LOGS}/{:06}", COUNT.fetch_add(1, Ordering::Relaxed));
    let mut file = File::options().append(true).create_new(true).open(&log).unwrap();
    writeln!(file, "{}", line.replace('\n', " ")).unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-c", line]).process_group(0).stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file);
    Process { line: line.into(), child: shell.spawn().unwrap(), log }
}

/// Waits for a condition, which `what` names in the failure.
#[track_caller]
pub fn wait_until(what: &str, holds: impl FnMut() -> bool) {
    assert!(holds_in_time(holds), "gave up waiting until {what}");
}

fn holds_in_time(mut holds: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !holds() {
        if start.elapsed() >= WAIT_TIMEOUT {
            return false;
        }
        thread::sleep((start.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(100)));
    }
    true
}

/// The end of what a command printed, for the report of a failure: indented, and with long lines cut short.
pub(crate) fn last_lines(text: &str, count: usize) -> String {
    let earlier = text.lines().count().saturating_sub(count);
    text.lines().skip(earlier).map(|line| format!("    {line:.300}\n")).collect()
}

/// A running command. Dropping it kills its process group.
#[must_use = "dropping a process kills it"]
pub struct Process {
    line: String,
    child: Child,
    log: String,
}

impl Process {
    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Its stdout and stderr so far.
    pub fn text(&self) -> String {
        let bytes = fs::read(&self.log).unwrap();
        String::from_utf8_lossy(&bytes).split_once('\n').unwrap().1.into()
    }

    /// Whether it has yet to end.
    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Sends a signal: `rustix::process::Signal::KILL`, for one.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits for a condition, and fails at once if the process ends without it.
    #[track_caller]
    pub fn wait_for(&mut self, what: &str, holds: impl Fn(&Self) -> bool) {
        let mut held = false;
        let is_over = holds_in_time(|| {
            let running = self.is_running();
            held = holds(self);
            held || !running
        });

        let what = format!("`{}` {what}", self.line);
        assert!(is_over, "gave up waiting until {what}:\n{}", last_lines(&self.text(), 8));
        assert!(held, "waited until {what}, but it ended with {}", self.child.wait().unwrap());
    }

    /// Waits until its output holds `text`.
    #[track_caller]
    pub fn wait_for_text(&mut self, text: &str) {
        self.wait_for(&format!("prints {text:?}"), |process| process.text().contains(text));
    }

    /// Whether one of its descriptors is a kernel TCP socket that listens. A child's count, as under `--summary`.
    pub fn listens_in_kernel(&self) -> bool {
        let pid = self.pid();
        let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
        let family = format!("{pid} {children}");
        let directories = family.split_whitespace().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/fd")));
        let descriptors = directories.flatten().flatten();
        let targets: Vec<_> = descriptors.filter_map(|entry| fs::read_link(entry.path()).ok()).collect();
        let tables =
            ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/{pid}/net/{name}")).unwrap_or_default());
        tables.concat().lines().any(|row| {
            let columns: Vec<_> = row.split_whitespace().collect();
            columns[3] == "0A" && targets.contains(&format!("socket:[{}]", columns[9]).into())
        })
    }

    /// Waits for it to end, in whatever way.
    #[track_caller]
    pub fn finish(mut self) -> Output {
        let has_ended = holds_in_time(|| !self.is_running());
        assert!(has_ended, "gave up waiting until `{}` ends:\n{}", self.line, last_lines(&self.text(), 8));
        Output { status: self.child.wait().unwrap(), text: self.text(), line: self.line.clone() }
    }

    /// Waits for it to exit with status 0.
    #[track_caller]
    pub fn succeed(self) -> Output {
        let output = self.finish();
        let Output { line, status, text } = &output;
        assert!(status.success(), "`{line}` ended with {status}:\n{}", last_lines(text, 8));
        output
    }

    /// Waits for it to exit with another status. A crash does not count.
    #[track_caller]
    pub fn fail(self) -> Output {
        let output = self.finish();
        let failed = output.status.code().is_some_and(|code| code != 0 && !(129..160).contains(&code));
        assert!(failed, "`{}` should have failed cleanly, but ended with {}", output.line, output.status);
        output
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.is_running() {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
    }
}

/// Bytes of payload, in requests of every kind.
#[derive(Default)]
pub struct Carried {
    /// In a run's own requests.
    pub sent: u64,
    /// In its peers'.
    pub received: u64,
}

/// What a command left when it ended.
pub struct Output {
    /// How it ended.
    pub status: ExitStatus,
    /// Its stdout and stderr, as they came.
    pub text: String,
    line: String,
}

impl Output {
    /// Asserts that it printed `text`.
    #[track_caller]
    pub fn expect(&self, text: &str) -> &Self {
        assert!(self.text.contains(text), "`{}` did not print {text:?}", self.line);
        self
    }

    /// The number that it printed after `text`.
    #[track_caller]
    pub fn number_after(&self, text: &str) -> u64 {
        let (_, rest) = self.expect(text).text.split_once(text).unwrap();
        rest.split_whitespace().next().unwrap().parse().unwrap()
    }

    /// The totals of what `weft run --summary` has printed.
    pub fn carried(&self) -> Carried {
        let mut carried = Carried::default();
        for line in self.text.lines() {
            let cells: Vec<_> = line.split_whitespace().collect();
            if let ["Send" | "Write" | "Read" | "Atomic", _, sent, _, received] = cells[..] {
                carried.sent += sent.parse::<u64>().unwrap();
                carried.received += received.parse::<u64>().unwrap();
            }
        }
        carried
    }

    /// A counter of each engine that has any of it, from the lines that `--log info` gives at exit.
    pub fn logged(&self, counter: &str) -> Vec<u64> {
        let values = self.text.split_whitespace().filter_map(|word| word.strip_prefix(counter)?.strip_prefix('='));
        values.map(|value| value.parse().unwrap()).collect()
    }

    /// Asserts that it printed one line and no more, which holds `text`.
    #[track_caller]
    pub fn expect_one_line(&self, text: &str) -> &Self {
        assert_eq!(self.text.lines().count(), 1, "`{}` should print one line", self.line);
        self.expect(text)
    }
}
