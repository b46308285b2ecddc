//! Quantities as people type and read them: sizes, durations, CPU lists and rounded figures.

use std::time::Duration;

use jiff::SignedDuration;
use rustix::thread::CpuSet;

fn split_unit(text: &str) -> Option<(f64, &str)> {
    let (number, unit) = text.split_at(text.find(|c: char| c.is_alphabetic()).unwrap_or(text.len()));
    number.trim().parse().ok().filter(|number: &f64| *number >= 0.0).map(|number| (number, unit))
}

pub fn parse_size(text: &str) -> Result<u64, String> {
    let bytes = split_unit(text).and_then(|(number, unit)| {
        let scale: u64 = match unit.to_ascii_lowercase().as_str() {
            "" | "b" => 1,
            "kb" => 1_000,
            "mb" => 1_000_000,
            "gb" => 1_000_000_000,
            "k" | "kib" => 1 << 10,
            "m" | "mib" => 1 << 20,
            "g" | "gib" => 1 << 30,
            _ => return None,
        };
        Some(number * scale as f64).filter(|bytes| (1.0..1e18).contains(bytes))
    });
    bytes
        .map(|bytes| bytes as u64)
        .ok_or_else(|| "write a size above zero, such as 100, 16KiB, 1MB or 2GiB".into())
}

/// A number with one unit, which is seconds if it is left out.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    const YEAR: SignedDuration = SignedDuration::from_hours(365 * 24);
    let duration = split_unit(text).and_then(|(number, unit)| {
        let unit = if unit.is_empty() { "s" } else { unit };
        // jiff takes no number such as `.5`, and none with more than nine decimals.
        let duration: SignedDuration = format!("{:.9}{unit}", number.abs()).parse().ok()?;
        duration.try_into().ok().filter(|_| duration <= YEAR)
    });
    duration.ok_or_else(|| "write a duration such as 500ms, 10s or 2m".into())
}

pub fn parse_seconds(text: &str) -> Result<f64, String> {
    parse_duration(text).map(|duration| duration.as_secs_f64())
}

/// Seconds, for a time that Kafka's users would type in milliseconds. Only 0 needs no unit.
pub fn parse_with_unit(text: &str) -> Result<f64, String> {
    let seconds =
        parse_seconds(text).ok().filter(|seconds| *seconds == 0.0 || text.contains(char::is_alphabetic));
    seconds.ok_or_else(|| "write a time with its unit, such as 10ms".into())
}

pub fn parse_setting(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((key, value)) if !key.trim().is_empty() => Ok((key.trim().to_owned(), value.trim().to_owned())),
        _ => Err("write it as key=value".into()),
    }
}

/// CPU numbers, in order and without repeats.
#[derive(Clone, Debug, PartialEq)]
pub struct CpuList(pub Vec<usize>);

pub fn parse_cpus(text: &str) -> Result<CpuList, String> {
    let mut cpus = Vec::new();
    for part in text.split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        match (first.trim().parse::<usize>(), last.trim().parse::<usize>()) {
            (Ok(first), Ok(last)) if first <= last && last < CpuSet::MAX_CPU => cpus.extend(first..=last),
            _ => return Err("write CPU numbers such as 0, 0,2 or 4-7".into()),
        }
    }
    cpus.sort_unstable();
    cpus.dedup();
    Ok(CpuList(cpus))
}

pub fn nanos(seconds: f64) -> u64 {
    Duration::from_secs_f64(seconds).as_nanos() as u64
}

/// A whole number with its thousands marked.
pub fn count(value: u64) -> String {
    indicatif::HumanCount(value).to_string()
}

/// A number to three significant digits, or whole if it has more.
pub fn figure(value: f64) -> String {
    match value {
        _ if !value.is_finite() => "-".to_owned(),
        0.0 => "0".to_owned(),
        99.95.. => count(value.round() as u64),
        9.995.. => format!("{value:.1}"),
        0.9995.. => format!("{value:.2}"),
        _ => format!("{value:.3}"),
    }
}

pub fn latency(micros: f64) -> String {
    match micros {
        999_500.0.. => format!("{} s", figure(micros / 1e6)),
        999.5.. => format!("{} ms", figure(micros / 1e3)),
        _ => format!("{} µs", figure(micros)),
    }
}

pub fn size(bytes: u64) -> String {
    for (unit, scale) in [("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)] {
        if bytes >= scale && bytes.is_multiple_of(scale) {
            return format!("{} {unit}", bytes / scale);
        } else if bytes >= scale {
            return format!("{} {unit}", figure(bytes as f64 / scale as f64));
        }
    }
    format!("{bytes} B")
}

pub fn plural(number: impl TryInto<u64>, noun: &str) -> String {
    let number = number.try_into().unwrap_or(0);
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

/// With two decimals, or with as many as show two significant digits.
pub fn ratio(value: f64) -> String {
    match value {
        99.95.. => format!("{}x", figure(value)),
        0.0995.. => format!("{value:.2}x"),
        1e-12.. => format!("{value:.*}x", (1.0 - value.log10().floor()) as usize),
        _ => "0x".to_owned(),
    }
}

pub fn percent(share: f64) -> String {
    if share.is_finite() { format!("{:.0}%", share * 100.0) } else { "-".to_owned() }
}

/// For example `a, b and c`.
pub fn list(items: &[String]) -> String {
    match items {
        [rest @ .., last] if !rest.is_empty() => format!("{} and {last}", rest.join(", ")),
        _ => items.concat(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_decimal_and_binary_units() {
        assert_eq!(["100", "1MB", "1.5KiB", "2g"].map(parse_size), [100, 1_000_000, 1536, 2 << 30].map(Ok));
        for bad in ["", "0", "-1", "KiB", "1 parsec", "inf", "1e30"] {
            assert!(parse_size(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn durations_are_seconds_unless_they_say_otherwise() {
        assert_eq!(["0", "3", "250ms", "2m"].map(parse_seconds), [0.0, 3.0, 0.25, 120.0].map(Ok));
        assert_eq!(
            [".5", "2. s", "50µs", "50us", "1.5h"].map(parse_seconds),
            [0.5, 2.0, 5e-5, 5e-5, 5400.0].map(Ok)
        );
        assert!(parse_seconds("NaN").is_err() && parse_seconds("-1s").is_err());
    }

    #[test]
    fn no_ratio_prints_as_zero_that_is_not() {
        assert_eq!(
            [2.5, 0.5, 0.047, 0.0047, 3e-5, 1234.5].map(ratio),
            ["2.50x", "0.50x", "0.047x", "0.0047x", "0.000030x", "1,235x"]
        );
    }

    #[test]
    fn cpu_lists_take_ranges() {
        assert_eq!(parse_cpus("4-6,0,5"), Ok(CpuList(vec![0, 4, 5, 6])));
        assert!(parse_cpus("3-1").is_err() && parse_cpus("99999").is_err());
    }

    #[test]
    fn rounding_carries_into_the_next_unit() {
        assert_eq!([22.44, 999.7, 1_234_567.0].map(latency), ["22.4 µs", "1.00 ms", "1.23 s"]);
        assert_eq!([99.96, 1_234_567.4].map(figure), ["100", "1,234,567"]);
    }
}
