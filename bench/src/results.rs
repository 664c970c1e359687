//! From samples to medians and ratios. The fields' names are the JSON's.
//!
//! Samples are compared only with others from the same placement of the two cores: with a shared cache, or without.

use std::collections::HashSet;
use std::ptr;

use serde::Serialize;

use crate::figure::{Figure, INSTRUCTIONS_UNIT};
use crate::statistics::{histogram, median, sorted};
use crate::trial::{Contender, Measure, Trial};

/// If the raw link's best figure is this many times its worst, the cores have had both placements.
const TWO_PLACEMENTS: f64 = 1.8;

/// The units of ratios, sizes and counts, which do not depend on the placement of the cores.
const UNTIMED_UNITS: [&str; 6] = ["%", "×", "B", "KiB", "MB", INSTRUCTIONS_UNIT];

/// One figure from one run of a trial.
pub struct Sample<'a> {
    /// What was run.
    pub trial: &'a Trial,
    /// What it yielded.
    pub figure: Figure,
    /// The raw link's Gbit/s just before, and just after. A reading that failed is NaN.
    pub gauges: [f64; 2],
}

/// One run of a trial that gave no figure.
#[derive(Serialize)]
pub struct Failure {
    /// What was to carry the traffic.
    pub contender: Contender,
    /// The trial's name.
    pub work: String,
    /// What was run, with the client last.
    pub commands: Vec<String>,
    /// One line, and then the end of what the program printed.
    pub cause: String,
}

/// Everything that a run found, as `results.json` holds it.
#[derive(Serialize)]
pub struct Results {
    /// weft's version.
    pub version: &'static str,
    /// The CPU's model name.
    pub cpu: String,
    /// Whether it ran in the QEMU guest.
    pub emulated: bool,
    /// How many times every trial ran, at least.
    pub rounds: u32,
    /// The fastest first.
    pub groups: Vec<Group>,
    /// Samples during which the placement changed, or was not known, and that are in no group.
    pub unsorted: usize,
    /// The runs that gave no figure.
    pub failures: Vec<Failure>,
}

/// The figures that were taken with one placement of the cores.
#[derive(Serialize)]
pub struct Group {
    /// The placement, in words.
    pub name: &'static str,
    /// The raw link's median, or 0 if nothing was timed.
    pub raw_gbits: f64,
    /// In the order of the trials.
    pub rows: Vec<Row>,
}

/// The samples of one figure of one trial, summed up.
#[derive(Serialize)]
pub struct Row {
    /// What carried the traffic.
    pub contender: Contender,
    /// The figure's name, or else the trial's.
    pub work: String,
    /// What was measured.
    pub measure: Measure,
    /// The bytes in one message.
    pub size: u32,
    /// For the contenders to which it applies.
    pub mtu: Option<u16>,
    /// It goes into a plot, and not into a table.
    pub plotted: bool,
    /// What was run, with the client last.
    pub commands: Vec<String>,
    /// Of the median and the samples.
    pub unit: String,
    /// Of the samples.
    pub median: f64,
    /// In ascending order.
    pub samples: Vec<f64>,
    /// How many cores were busy.
    pub cores: f64,
    /// The 50th, 99th and 99.9th, in microseconds, over every message of every sample.
    pub percentiles: Option<[f64; 3]>,
    /// Both sides' CPU time for one message.
    pub cpu_ns_per_message: Option<f64>,
    /// Both sides' CPU time for one byte.
    pub cpu_ns_per_byte: Option<f64>,
    /// The median divided by the raw link's, for weft on memif.
    pub against_raw: Option<f64>,
    /// The median divided by that of the best other stack.
    pub against_fastest_peer: Option<f64>,
}

/// The gauge's readings that did not fail, in ascending order.
fn readings(samples: &[Sample]) -> Vec<f64> {
    sorted(samples.iter().flat_map(|sample| sample.gauges).filter(|gauge| !gauge.is_nan()))
}

/// The raw link's Gbit/s that separates the two placements, if both were seen.
pub fn placement_threshold(samples: &[Sample]) -> Option<f64> {
    let gauges = readings(samples);
    // The very ends may be accidents.
    let slow = *gauges.get(gauges.len() / 20)?;
    let fast = gauges[gauges.len() - 1 - gauges.len() / 50];
    (fast > TWO_PLACEMENTS * slow).then(|| (slow * fast).sqrt())
}

impl Results {
    /// Sorts the samples into groups, and compares the rows within each.
    pub fn new(samples: &[Sample], failures: Vec<Failure>, rounds: u32, emulated: bool) -> Self {
        let bands = match placement_threshold(samples) {
            Some(threshold) => {
                vec![("cores that share a cache", threshold..f64::MAX), ("cores that share no cache", 0.0..threshold)]
            }
            None => vec![("one placement of the cores", 0.0..f64::MAX)],
        };

        let is_untimed = |sample: &&Sample| UNTIMED_UNITS.contains(&sample.figure.unit.as_str());
        let (untimed, mut timed): (Vec<_>, Vec<_>) = samples.iter().partition(is_untimed);
        let peers: Vec<_> = timed.iter().map(|sample| sample.trial).filter(|trial| trial.contender.is_peer()).collect();

        let mut groups = Vec::new();
        let mut shown = HashSet::new();
        for (name, band) in bands {
            let is_in_band = |sample: &mut &Sample| sample.gauges.iter().all(|gauge| band.contains(gauge));
            let members: Vec<_> = timed.extract_if(.., is_in_band).collect();
            if !members.is_empty() {
                shown.extend(members.iter().map(|sample| ptr::from_ref(sample.trial)));
                let raw_gbits = median(members.iter().flat_map(|sample| sample.gauges));
                groups.push(Group { name, raw_gbits, rows: compared(rows(members), &peers) });
            }
        }

        // A trial that has no better sample still gets its row, though no ratio.
        let lacks_row =
            |sample: &mut &Sample| !sample.trial.is_plotted && !shown.contains(&ptr::from_ref(sample.trial));
        let last_resorts: Vec<_> = timed.extract_if(.., lacks_row).collect();
        let gauges = readings(samples);
        let raw_gbits = if gauges.is_empty() { 0.0 } else { median(gauges.into_iter()) };
        for (name, members) in [("cores that moved meanwhile", last_resorts), ("any placement of the cores", untimed)] {
            if !members.is_empty() {
                groups.push(Group { name, raw_gbits, rows: rows(members) });
            }
        }

        let unsorted = timed.len();
        Self { version: env!("CARGO_PKG_VERSION"), cpu: cpu_model(), emulated, rounds, groups, unsorted, failures }
    }
}

/// The model name of the first CPU.
pub fn cpu_model() -> String {
    let cpus = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpus.lines().find_map(|line| line.strip_prefix("model name\t: "));
    model.unwrap_or("an unknown CPU").into()
}

/// A row for each figure of each trial in a group.
fn rows(mut samples: Vec<&Sample>) -> Vec<Row> {
    // The trials lie in one slice, so their addresses give their order.
    samples.sort_by_key(|sample| ptr::from_ref(sample.trial));

    let mut rows = Vec::new();
    while let Some(&first) = samples.first() {
        let is_same = |other: &mut &Sample| ptr::eq(other.trial, first.trial) && other.figure.name == first.figure.name;
        let figures: Vec<_> = samples.extract_if(.., is_same).map(|sample| &sample.figure).collect();
        rows.push(Row::new(first.trial, &figures));
    }
    rows
}

/// Gives a group's rows their ratios. `peers` are the other stacks' trials, from every group.
fn compared(mut rows: Vec<Row>, peers: &[&Trial]) -> Vec<Row> {
    for index in 0..rows.len() {
        if rows[index].measure != Measure::Other {
            rows[index].against_raw = rows[index].ratio_to_raw(&rows);
            rows[index].against_fastest_peer = rows[index].ratio_to_fastest_peer(&rows, peers);
        }
    }
    rows
}

impl Row {
    /// Sums up one figure from each of several runs of `trial`.
    fn new(trial: &Trial, figures: &[&Figure]) -> Self {
        let first = figures[0];
        let work = if first.name.is_empty() { &trial.work } else { &first.name };
        let middle = median(figures.iter().map(|figure| figure.value));
        let cores = median(figures.iter().map(|figure| figure.cores));

        let nanos_per_message = match trial.measure {
            Measure::Bandwidth => 8.0 * f64::from(trial.size) / middle,
            Measure::Latency => 1e3 * middle,
            Measure::Rate => 1e3 / middle,
            Measure::Other => 0.0,
        };
        // The runs for the plots are too short for their load to be known.
        let cpu_nanos = Some(cores * nanos_per_message).filter(|&nanos| nanos > 0.0 && !trial.is_plotted);

        Self {
            contender: trial.contender,
            work: work.clone(),
            measure: trial.measure,
            size: trial.size,
            mtu: trial.mtu,
            plotted: trial.is_plotted,
            commands: trial.commands.clone(),
            unit: first.unit.clone(),
            median: middle,
            samples: sorted(figures.iter().map(|figure| figure.value)),
            cores,
            percentiles: percentiles(figures),
            cpu_ns_per_message: cpu_nanos,
            cpu_ns_per_byte: cpu_nanos.map(|nanos| nanos / f64::from(trial.size)),
            against_raw: None,
            against_fastest_peer: None,
        }
    }

    /// Rows are compared if they agree in this.
    fn category(&self) -> (Measure, u32, bool) {
        (self.measure, self.size, self.plotted)
    }

    fn ratio_to_raw(&self, group: &[Self]) -> Option<f64> {
        if !matches!(self.contender, Contender::Memif | Contender::Roce) {
            return None;
        }
        let mut comparable = group.iter().filter(|row| row.category() == self.category());
        let raw = comparable.find(|row| row.contender == Contender::Raw && row.mtu == self.mtu)?;
        Some(self.median / raw.median)
    }

    /// `None` unless each comparable peer has a row in the group, since one that is missing might be the fastest.
    fn ratio_to_fastest_peer(&self, group: &[Self], peers: &[&Trial]) -> Option<f64> {
        let comparable: Vec<_> = group.iter().filter(|row| row.category() == self.category()).collect();
        for peer in peers {
            let is_comparable = (peer.measure, peer.size, peer.is_plotted) == self.category();
            if is_comparable && !comparable.iter().any(|row| row.commands == peer.commands) {
                return None;
            }
        }

        let better = if self.measure == Measure::Latency { f64::min } else { f64::max };
        let medians = comparable.iter().filter(|row| row.contender.is_peer()).map(|row| row.median);
        Some(self.median / medians.reduce(better)?)
    }
}

/// See [`Row::percentiles`].
fn percentiles(figures: &[&Figure]) -> Option<[f64; 3]> {
    let mut all = histogram();
    for latencies in figures.iter().flat_map(|figure| &figure.latencies) {
        all += latencies;
    }

    let micros_at = |quantile| all.value_at_quantile(quantile) as f64 / 1e3;
    (!all.is_empty()).then(|| [0.5, 0.99, 0.999].map(micros_at))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_are_compared_only_within_their_placement() {
        let trials = crate::parts::list(&[crate::parts::Part::Speed], 1.0);
        let sample = |work: &str, value, gauges| {
            let trial = trials.iter().find(|trial| trial.work == work).unwrap();
            Sample { trial, figure: Figure { value, ..Figure::default() }, gauges }
        };
        let fast = [120.0, 110.0];
        let slow = [40.0, 35.0];
        let mut samples = vec![sample("ib_write_bw", 1000.0, [120.0, 40.0])];
        samples.extend([60.0, 90.0, 70.0].map(|value| sample("ib_write_bw", value, fast)));
        samples.extend(
            [("9014-byte frames", 140.0), ("tcp_bw", 28.0), ("tag_bw", 14.0)]
                .map(|(work, value)| sample(work, value, fast)),
        );
        samples.extend(
            [("9014-byte frames", 40.0), ("ib_write_bw", 30.0), ("tag_bw", 9.0)]
                .map(|(work, value)| sample(work, value, slow)),
        );
        let results = Results::new(&samples, Vec::new(), 1, false);
        let ratios = |group: &Group| (group.rows[1].against_raw, group.rows[1].against_fastest_peer);
        assert_eq!(results.groups.iter().map(ratios).collect::<Vec<_>>(), [(Some(0.5), Some(2.5)), (Some(0.75), None)]);
        assert_eq!(results.unsorted, 1);
    }

    #[test]
    fn a_trial_whose_cores_always_moved_has_a_row_and_no_ratio() {
        let trials = crate::parts::list(&[crate::parts::Part::Speed], 1.0);
        let samples = [("9014-byte frames", [120.0, 40.0]), ("ib_write_bw", [40.0, 120.0])].map(|(work, gauges)| {
            let trial = trials.iter().find(|trial| trial.work == work).unwrap();
            Sample { trial, figure: Figure { value: 50.0, ..Figure::default() }, gauges }
        });

        let results = Results::new(&samples, Vec::new(), 1, false);
        let row = &results.groups[0].rows[1];
        assert_eq!((row.work.as_str(), row.against_raw, results.unsorted), ("ib_write_bw", None, 0));
    }
}
