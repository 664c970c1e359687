//! From each program's output to figures.

use hdrhistogram::Histogram;

use crate::figure::Figure;
use crate::statistics::histogram;
use crate::trial::{Measure, Trial};

/// The trial's measure, from the time that one message takes.
fn timed(trial: &Trial, seconds: f64) -> Option<Vec<Figure>> {
    let (value, unit) = match trial.measure {
        Measure::Bandwidth => (8e-9 * f64::from(trial.size) / seconds, "Gbit/s"),
        Measure::Rate => (1e-6 / seconds, "M/s"),
        _ => (1e6 * seconds, "µs"),
    };
    value.is_normal().then(|| vec![Figure { unit: unit.into(), value, ..Figure::default() }])
}

/// The trial's measure, from the median of these latencies.
fn median_of(trial: &Trial, latencies: Histogram<u64>) -> Option<Vec<Figure>> {
    let mut figures = timed(trial, latencies.value_at_quantile(0.5) as f64 / 1e9)?;
    figures[0].latencies = Some(latencies);
    Some(figures)
}

/// The numbers in the last line that has at least `count` of them.
fn last_row(text: &str, count: usize) -> Option<Vec<f64>> {
    let numbers = |line: &str| line.split_whitespace().filter_map(|cell| cell.parse().ok()).collect::<Vec<_>>();
    text.lines().rev().map(numbers).find(|row| row.len() >= count)
}

/// Reads `ib_write_bw` and the other programs of perftest.
pub fn perftest(trial: &Trial, text: &str) -> Option<Vec<Figure>> {
    if trial.measure != Measure::Latency {
        // Mebibytes a second have the more digits for large messages, and millions of messages for small.
        let row = last_row(text, 5)?;
        let size = f64::from(trial.size);
        let bytes_per_second = row[3] * f64::from(1 << 20);
        let millions_per_second = row[4];
        let seconds = if size > 1000.0 { size / bytes_per_second } else { 1e-6 / millions_per_second };
        return timed(trial, seconds);
    }

    // With -U, each message has a line: its number, a comma and its microseconds.
    let mut latencies = histogram();
    for micros in text.lines().filter_map(|line| line.split_once(", ")?.1.parse::<f64>().ok()) {
        // It divides by zero if it could not time the clock.
        if !micros.is_finite() {
            return None;
        }
        latencies.record((micros * 1e3) as u64).ok()?;
    }
    median_of(trial, latencies)
}

/// Reads `qperf`.
pub fn qperf(trial: &Trial, text: &str) -> Option<Vec<Figure>> {
    // Nanoseconds, or bytes a second.
    let value = last_row(text, 1)?[0];
    timed(trial, if trial.measure == Measure::Latency { value / 1e9 } else { f64::from(trial.size) / value })
}

/// Reads `ucx_perftest`.
pub fn ucx(trial: &Trial, text: &str) -> Option<Vec<Figure>> {
    // The count, the median, two mean times, two bandwidths and two rates.
    let row = last_row(text, 8)?;
    timed(trial, if trial.measure == Measure::Latency { row[1] / 1e6 } else { 1.0 / row[7] })
}

/// Reads `fi_pingpong`.
pub fn libfabric(trial: &Trial, text: &str) -> Option<Vec<Figure>> {
    // The last column but one is the microseconds for a transfer.
    let micros = *last_row(text, 3)?.iter().nth_back(1)?;
    timed(trial, micros / 1e6)
}

/// Reads `valkey-benchmark --csv`, whose rows begin with a command and its requests a second.
pub fn valkey(_: &Trial, text: &str) -> Option<Vec<Figure>> {
    let figure = |command: &str| {
        let row = text.lines().find_map(|line| line.strip_prefix(&format!("\"{command}\",\"")))?;
        let rate: f64 = row.split('"').next()?.parse().ok()?;
        rate.is_normal().then(|| Figure {
            name: command.into(),
            unit: "k/s".into(),
            value: rate / 1e3,
            ..Figure::default()
        })
    };
    Some(vec![figure("SET")?, figure("GET")?])
}

/// The raw link's lines are `NANOSECONDS COUNT` for a latency, and otherwise `BYTES FRAMES SECONDS`.
pub fn raw(trial: &Trial, text: &str) -> Option<Vec<Figure>> {
    if trial.measure != Measure::Latency {
        let [bytes, frames, seconds] = last_row(text, 3)?[..] else { return None };
        let messages = if trial.measure == Measure::Rate { frames } else { bytes / f64::from(trial.size) };
        return timed(trial, seconds / messages);
    }

    let mut latencies = histogram();
    for (nanos, count) in text.lines().filter_map(|line| line.split_once(' ')) {
        latencies.record_n(nanos.parse().ok()?, count.parse().ok()?).ok()?;
    }
    median_of(trial, latencies)
}

/// What [`crate::figure::print_figure`] wrote.
pub fn figures(_: &Trial, text: &str) -> Option<Vec<Figure>> {
    let figure = |line: &str| {
        let [name, value, unit] = line.split('\t').collect::<Vec<_>>()[..] else { return None };
        Some(Figure { name: name.into(), unit: unit.into(), value: value.parse().ok()?, ..Figure::default() })
    };
    let figures: Vec<_> = text.lines().filter_map(figure).collect();
    (!figures.is_empty()).then_some(figures)
}

#[cfg(test)]
mod tests {
    use crate::parts::Part;
    use crate::trial::Contender;
    use crate::trials::Builder;

    #[test]
    fn each_programs_units_become_the_same() {
        let trials = crate::parts::list(&[Part::Speed], 1.0);
        for (work, text, expected) in [
            ("ib_write_bw", " #bytes #iterations\n 65536 1000 0.00 1192.093 0.019073\n-----", 10.0),
            ("tcp_bw", "tcp_bw:\n    bw  =  1250000000 bytes/sec\nquit:", 10.0),
            ("tag_bw", "| # iterations |\n 1000 50.0 52.0 52.4 1190.0 1192.1 19000 19073", 10.0),
            ("fi_pingpong", "bytes #sent\n64k 1k =1k 125m 0.10s 1250.00 52.43 0.02", 10.0),
            ("9014-byte frames", "2500000000 277346 2.0", 10.0),
            ("ib_send_lat", "#, usec\n1, 0.9\n2, 1.5\n3, 70\n 8 3 0.9 70 1.5", 1.5),
            ("tcp_lat", "tcp_lat:\n    latency  =  1500 ns", 1.5),
        ] {
            let trial = trials.iter().find(|trial| trial.work == work).unwrap();
            let value = (trial.reader)(trial, text).unwrap()[0].value;
            assert!((value / expected - 1.0).abs() < 1e-3, "{work}: {value}");
            assert!((trial.reader)(trial, "an error").is_none(), "{work}");
        }
    }

    #[test]
    fn the_latencies_of_a_perftest_that_could_not_time_its_clock_are_no_result() {
        let trials = crate::parts::list(&[Part::Speed], 1.0);
        let trial = trials.iter().find(|trial| trial.work == "ib_send_lat").unwrap();
        assert!(super::perftest(trial, "#, usec\n1, inf\n2, inf\n3, inf").is_none());
    }

    #[test]
    fn valkey_must_report_both_commands() {
        let trial = Builder { effort: 1.0 }.valkey(Contender::Tcp, 1);
        let set = "\"test\",\"rps\"\n\"SET\",\"9000.00\",\"0.093\"\n";
        assert!(super::valkey(&trial, set).is_none());

        let figures = super::valkey(&trial, &format!("{set}\"GET\",\"8500.00\",\"0.099\"\n")).unwrap();
        let found: Vec<_> = figures.iter().map(|figure| (figure.name.as_str(), figure.value)).collect();
        assert_eq!(found, [("SET", 9.0), ("GET", 8.5)]);
    }
}
