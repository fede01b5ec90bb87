//! What commands print: text for people, or one JSON object a line.
//!
//! Results go to standard output. Logs, and problems as text, go to standard error. A reader
//! that has gone away, as after `| head`, stops nothing.

use std::fmt::Display;
use std::io::{IsTerminal, Write};

use anstyle::{AnsiColor, Style};
use indicatif::{HumanBytes, HumanCount};
use serde::Serialize;
use tabwriter::TabWriter;

use crate::config::{Level, Problem};
use crate::model::{Error, PageReport, Report, Status, Trigger};

pub(super) const GREEN: Style = AnsiColor::Green.on_default();
pub(super) const YELLOW: Style = AnsiColor::Yellow.on_default();
pub(super) const RED: Style = AnsiColor::Red.on_default();
pub(super) const BOLD: Style = Style::new().bold();

#[derive(Clone, Copy)]
pub(super) struct Output {
    pub json: bool,
}

impl Output {
    pub fn shows_progress(self) -> bool {
        !self.json && std::io::stderr().is_terminal()
    }

    /// Prints `value` as JSON, or else `text`. Returns whether anyone is still reading.
    pub fn result(self, value: &impl Serialize, text: impl FnOnce() -> String) -> bool {
        match self.json {
            true => {
                writeln!(std::io::stdout(), "{}", serde_json::to_string(value).unwrap_or_default())
            }
            false => writeln!(anstream::stdout(), "{}", text()),
        }
        .is_ok()
    }

    /// Prints each of `rows` as JSON, or else all as a table.
    pub fn table<T: Serialize, const N: usize>(
        self,
        rows: &[T],
        heads: [&str; N],
        cells: impl Fn(&T) -> [String; N],
    ) {
        if self.json {
            return rows.iter().for_each(|row| _ = self.result(row, String::new));
        }
        let mut table = TabWriter::new(std::io::stdout());
        _ = writeln!(table, "{}", heads.join("\t"));
        rows.iter().for_each(|row| {
            _ = writeln!(table, "{}", cells(row).map(|cell| printable(&cell)).join("\t"))
        });
        _ = table.flush();
    }

    /// Says something that is no result.
    pub fn note(self, text: impl Display) {
        if self.json {
            tracing::info!("{text}");
        } else {
            _ = writeln!(anstream::stderr(), "{text}");
        }
    }

    pub fn report(self, report: &Report) {
        self.result(report, || summary(report));
        self.report_error(report);
    }

    /// Shows people why a run did not end `ok`. In JSON the report says so itself.
    pub fn report_error(self, report: &Report) {
        for problem in report.pages.iter().flat_map(|pages| &pages.problems).filter(|_| !self.json)
        {
            let error = Error::permanent(format!("job `{}`: {problem}", report.subject()));
            self.problems(&[Problem::new(Level::Warning, error, None)]);
        }
        if let Some(message) = report.error.as_ref().filter(|_| !self.json) {
            let level = if report.status == Status::Held { Level::Warning } else { Level::Error };
            let error = Error::permanent(format!("job `{}`: {message}", report.subject()));
            self.problems(&[Problem::new(
                level,
                Error { help: report.help.clone(), ..error },
                None,
            )]);
        }
    }

    pub fn error(self, error: Error) {
        self.problems(&[Problem::new(Level::Error, error, None)]);
    }

    /// Shows problems that do not stop the command, and so are not among its results.
    pub fn warnings(self, problems: &[Problem]) {
        for problem in problems {
            match self.json {
                true => {
                    _ = writeln!(
                        std::io::stderr(),
                        "{}",
                        serde_json::to_string(problem).unwrap_or_default()
                    )
                }
                false => self.problems(std::slice::from_ref(problem)),
            }
        }
    }

    pub fn problems(self, problems: &[Problem]) {
        for problem in problems {
            if self.json {
                self.result(problem, String::new);
                continue;
            }
            let (label, color) = match problem.level {
                Level::Error => ("error", RED.bold()),
                Level::Warning => ("warning", YELLOW.bold()),
            };
            let mut text =
                format!("{color}{label}{color:#}{BOLD}: {}{BOLD:#}", printable(&problem.message));
            text.extend(problem.location.iter().map(|location| format!("\n  --> {location}")));
            text.extend(problem.help.iter().map(|help| format!("\n  = help: {}", printable(help))));
            self.note(text);
        }
    }
}

/// A report in one line.
pub(super) fn summary(report: &Report) -> String {
    let counts = report.counts;
    let [created, updated, removed] = match report.trigger {
        Trigger::Plan => ["to create", "to update", "to remove"],
        _ => ["created", "updated", "removed"],
    };
    let always = [
        (counts.created, created),
        (counts.updated, updated),
        (counts.unchanged, "unchanged"),
        (counts.removed, removed),
    ];
    let if_any = [
        (counts.held, "held"),
        (counts.purged, "left to a read after their purge"),
        (counts.skipped, "skipped"),
    ]
    .into_iter()
    .filter(|(count, _)| *count > 0);
    let counts: Vec<_> = always
        .into_iter()
        .chain(if_any)
        .map(|(count, what)| format!("{} {what}", HumanCount(count)))
        .collect();
    let filter = report.filter.map(|filter| {
        let (members, bytes) = (HumanCount(filter.members), HumanBytes(filter.bytes));
        format!(
            "{members} members in {bytes}, {:.3}% false positives",
            filter.false_positive_rate * 100.0
        )
    });
    let color = match report.status {
        Status::Ok => GREEN,
        Status::Held | Status::Running => YELLOW,
        Status::Failed | Status::Cancelled | Status::Interrupted => RED,
    };
    format!(
        "{BOLD}{}{BOLD:#}: {color}{}{color:#} in {:.2}s, {} {}: {}{}",
        report.subject(),
        report.status,
        report.duration_ms as f64 / 1000.0,
        HumanCount(report.counts.rows),
        if report.counts.rows == 1 { "row" } else { "rows" },
        filter.unwrap_or_else(|| counts.join(", ")),
        report
            .pages
            .iter()
            .filter(|pages| pages.requests + pages.failed > 0)
            .map(requests)
            .collect::<String>(),
    )
}

fn requests(pages: &PageReport) -> String {
    let statuses = pages.statuses.iter().map(|(status, count)| (*count, format!("× {status}")));
    let others = [(pages.hits, "cached"), (pages.misses, "not cached"), (pages.failed, "failed")];
    let counts = statuses
        .chain(others.map(|(count, what)| (count, what.into())))
        .filter(|(count, _)| *count > 0);
    let counts =
        Vec::from_iter(counts.map(|(count, what)| format!("{} {what}", HumanCount(count))));
    format!("; requests: {}", counts.join(", "))
}

/// `text` with its control characters spelled out, so that a row cannot drive the terminal.
pub(super) fn printable(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}
