//! Points in time and durations, as flags give them.

use std::time::UNIX_EPOCH;

/// Milliseconds since the epoch, from that number or from a date and a time. Without a zone it is UTC.
pub fn parse(text: &str) -> Result<i64, String> {
    if let Ok(millis @ 0..) = text.parse() {
        return Ok(millis);
    }
    let (local, east_ms) = split_zone(text).unwrap_or((text, 0));
    let since_epoch =
        humantime::parse_rfc3339_weak(local).ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    since_epoch.map(|since| since.as_millis() as i64 - east_ms).ok_or_else(|| {
        "expected a time such as 2025-01-31T12:00:00.000, with Z or +01:00 if you like, or milliseconds since 1970"
            .into()
    })
}

/// Milliseconds, from ISO 8601's days, hours, minutes and seconds.
pub fn parse_duration(text: &str) -> Result<i64, String> {
    let text = text.to_lowercase();
    let parts = text.strip_prefix('p').map(|rest| rest.split_once('t').unwrap_or((rest, "")));
    // Before the T, an M would be months.
    let parts = parts.filter(|(days, _)| !days.contains('m'));
    let duration = parts.and_then(|(days, time)| humantime::parse_duration(&format!("{days}{time}")).ok());
    let millis = duration.and_then(|duration| duration.as_millis().try_into().ok());
    millis.ok_or_else(|| "expected a duration such as PT15M or P1DT2H30M".into())
}

/// Takes `+01`, `+0100` or `+01:00` off the end.
fn split_zone(text: &str) -> Option<(&str, i64)> {
    let (local, zone) = text.split_at(text.rfind(['+', '-']).filter(|at| *at > "2025-01-31".len())?);
    let digits = zone[1..].replacen(':', "", 1);
    let (hours, minutes) = match (digits.len(), i64::from(digits.parse::<u16>().ok()?)) {
        (2, hours) => (hours, 0),
        (4, both) => (both / 100, both % 100),
        _ => return None,
    };
    let sign = if zone.starts_with('-') { -1 } else { 1 };
    (hours < 24 && minutes < 60).then_some((local, sign * (hours * 60 + minutes) * 60_000))
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn each_spelling_names_the_same_instant() {
        for text in [
            "86400500",
            "1970-01-02T00:00:00.500",
            "1970-01-02 00:00:00.5Z",
            "1970-01-02T05:30:00.500+05:30",
            "1970-01-01T22:00:00.500-02",
            "1970-01-01T22:00:00.500-0200",
        ] {
            assert_eq!(parse(text), Ok(86_400_500), "{text}");
        }
        for text in [
            "",
            "-1",
            "yesterday",
            "1970-13-01T00:00:00",
            "1970-01-02T00:00:00+25:00",
            "1970-01-02T00:00:00+é",
        ] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
