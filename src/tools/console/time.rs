//! Points in time and durations, as flags give them.

use jiff::fmt::temporal::{Pieces, SpanParser};
use jiff::{SpanRelativeTo, civil};

/// Milliseconds since the epoch, from that number or from a date and a time. Without a zone it is UTC.
pub fn parse(text: &str) -> Result<i64, &'static str> {
    let from_date = || {
        let pieces = Pieces::parse(text).ok().filter(|pieces| pieces.time_zone_annotation().is_none())?;
        let east_seconds = pieces.to_numeric_offset().map_or(0, |offset| offset.seconds());
        let local = pieces.date().to_datetime(pieces.time()?).duration_since(civil::date(1970, 1, 1).into());
        let is_valid = east_seconds.abs() < 24 * 3_600 && !local.is_negative();
        is_valid.then(|| local.as_millis() as i64 - i64::from(east_seconds) * 1_000)
    };
    text.parse().ok().filter(|millis| *millis >= 0).or_else(from_date).ok_or(
        "expected a time such as 2025-01-31T12:00:00.000, with Z or +01:00 if you like, or milliseconds since 1970",
    )
}

/// Milliseconds, from ISO 8601's days, hours, minutes and seconds.
pub fn parse_duration(text: &str) -> Result<i64, &'static str> {
    let span = SpanParser::new().parse_span(text).ok().filter(|span| !span.is_negative());
    let duration = span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()).ok());
    duration.map(|all| all.as_millis() as i64).ok_or("expected a duration such as PT15M or P1DT2H30M")
}

#[cfg(test)]
mod tests {
    use super::{parse, parse_duration};

    #[test]
    fn a_duration_has_no_months_and_no_sign() {
        assert_eq!(["P1DT2H30M", "pt0.5s"].map(parse_duration), [Ok(95_400_000), Ok(500)]);
        assert!(["P1M", "-PT1S", "15m", "P"].iter().all(|text| parse_duration(text).is_err()));
    }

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
