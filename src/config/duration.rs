//! Durations as people type them: `"90s"`, `"1h 30m"`, `"1 hour"`.

use std::time::Duration;

use super::section::Value;
use crate::model::{Error, Result};

/// Below this, a job would do nothing but run.
const SHORTEST: Duration = Duration::from_millis(100);
/// A hundred years, which keeps every sum of times far from overflowing.
const LONGEST: Duration = Duration::from_secs(100 * 31_557_600);

/// Any duration, zero included.
pub(super) fn any(value: &Value) -> Result<Duration> {
    parse(match value {
        Value::String(text) => text,
        Value::Integer(number) => number.as_str(),
        Value::Float(number) => number.as_str(),
        _ => "",
    })
}

/// Its errors are worded to follow a setting's name.
pub fn parse(text: &str) -> Result<Duration> {
    let text = text.trim();
    if text != "0" && text.parse::<f64>().is_ok_and(|number| number.is_finite() && number > 0.0) {
        return Err(Error::permanent("needs a unit")
            .help(format!("write \"{text}s\" for seconds, or \"{text}m\" for minutes")));
    }
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return Err(Error::permanent("uses `M`, which could be minutes or months")
            .help("write `m` for minutes, or `months`"));
    }
    match humantime::parse_duration(&text.to_lowercase()) {
        Ok(duration) if duration <= LONGEST => Ok(duration),
        Ok(_) => Err(Error::permanent("is longer than 100 years").help("shorten it")),
        Err(_) => Err(Error::permanent("is not a duration")
            .help("write a number and a unit, as in \"30s\", \"5m\", \"1h 30m\" or \"2 days\"")),
    }
}

/// A duration long enough to do something in.
pub(super) fn positive(value: &Value) -> Result<Duration> {
    let duration = any(value)?;
    if duration < SHORTEST {
        return Err(Error::permanent("is shorter than 100ms").help("lengthen it"));
    }
    Ok(duration)
}

/// `None` for `word`, in any case, and otherwise what `parse` makes of the value.
pub(super) fn or_word(
    word: &str,
    parse: fn(&Value) -> Result<Duration>,
    value: &Value,
) -> Result<Option<Duration>> {
    if value.as_str().is_some_and(|text| text.trim().eq_ignore_ascii_case(word)) {
        return Ok(None);
    }
    parse(value).map(Some).map_err(|error| {
        let help = format!("{}; or write \"{word}\"", error.help.as_deref().unwrap_or_default());
        error.help(help)
    })
}
