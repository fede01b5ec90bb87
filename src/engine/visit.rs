//! What the answers to a URL job's requests mean, and the count of them.

use std::sync::Arc;

use futures_util::{Stream, StreamExt};
use parking_lot::Mutex;
use reqwest::StatusCode;

use crate::http::{Visit, Web, is_overload, refusal};
use crate::model::{Error, PageReport, Pages, Result};

/// After so many URLs in a row that a host does not answer or is too busy for, it is left alone.
const PATIENCE: u32 = 100;

/// What became of one URL.
pub(super) enum Outcome {
    /// With the first variant's body, if the job stores that.
    Served {
        was_cached: bool,
        body: Option<Vec<u8>>,
    },
    /// 404 or 410.
    Gone,
    /// A redirect, or another answer that is no page and no error.
    Elsewhere,
    Failed,
}

pub(super) struct Visitor<'a> {
    web: &'a Arc<Web>,
    pages: &'a Arc<Pages>,
    report: &'a Mutex<PageReport>,
    progress: Mutex<Progress>,
    turn: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Default)]
struct Progress {
    /// Whether any URL had an answer that the job can use.
    any_served: bool,
    last_problem: Option<Error>,
    unanswered: u32,
}

impl<'a> Visitor<'a> {
    pub fn new(web: &'a Arc<Web>, pages: &'a Arc<Pages>, report: &'a Mutex<PageReport>) -> Self {
        Self { web, pages, report, progress: Mutex::default(), turn: Arc::default() }
    }

    /// What became of each of `urls`, by its index. It fails only to end the run.
    pub fn visit_all(
        &self,
        urls: Vec<String>,
    ) -> Result<impl Stream<Item = Result<(usize, Outcome)>>> {
        let parsed = urls.iter().map(|url| self.pages.access.admit(url)).collect();
        let visits = self.web.visit_all(self.pages, parsed, &self.turn)?;
        Ok(visits.map(move |(index, visits)| Ok((index, self.conclude(&urls[index], visits)?))))
    }

    /// Notes a URL that is not requested.
    pub fn note_refusal(&self, url: &str, error: Error) {
        self.note_failure(error.after(format_args!("`{url:.200}`")));
    }

    pub fn note_failure(&self, error: Error) {
        self.report.lock().note_failure(|| error.message.clone());
        self.progress.lock().last_problem = Some(error);
    }

    /// Fails if there were URLs, and not one of them was served.
    pub fn verdict(&self) -> Result<()> {
        let progress = self.progress.lock();
        let problem = progress.last_problem.clone().filter(|_| !progress.any_served);
        problem.map_or(Ok(()), |problem| Err(problem.within("no page was served")))
    }

    fn conclude(&self, text: &str, visits: Vec<Result<Visit>>) -> Result<Outcome> {
        let (mut first, mut all_cached, mut failure, mut is_answered) = (None, true, None, false);
        for visit in visits {
            let mut report = self.report.lock();
            report.requests += 1;
            let outcome = visit.and_then(|visit| {
                report.note_answer(visit.status.as_str(), visit.was_cached);
                all_cached &= visit.was_cached == Some(true);
                is_answered |= !is_overload(visit.status);
                self.judge(visit, text, &mut report)
            });
            first.get_or_insert(outcome.unwrap_or_else(|error| {
                failure.get_or_insert(error.within(format_args!("{text:.200}")));
                Outcome::Failed
            }));
        }
        if let Some(error) = failure.clone() {
            self.note_failure(error);
        }
        let mut progress = self.progress.lock();
        progress.unanswered = if is_answered { 0 } else { progress.unanswered + 1 };
        if let Some(error) = failure.filter(|_| progress.unanswered >= PATIENCE) {
            return Err(error.within(format_args!("{PATIENCE} URLs in a row have failed")));
        }
        progress.any_served |= matches!(first, Some(Outcome::Served { .. } | Outcome::Gone));
        Ok(match first {
            Some(Outcome::Served { body, .. }) => Outcome::Served { was_cached: all_cached, body },
            other => other.unwrap_or(Outcome::Failed),
        })
    }

    fn judge(
        &self,
        Visit { status, location, body, .. }: Visit,
        url: &str,
        report: &mut PageReport,
    ) -> Result<Outcome> {
        match status {
            StatusCode::NOT_FOUND | StatusCode::GONE if self.pages.is_stored => Ok(Outcome::Gone),
            _ if status.is_client_error() || status.is_server_error() => Err(refusal(status)),
            _ if body.is_some() || status.is_success() && !self.pages.is_stored => {
                Ok(Outcome::Served { was_cached: false, body })
            }
            // A further variant of a page that is stored.
            StatusCode::OK => Ok(Outcome::Elsewhere),
            _ => {
                let to = location.map(|to| format!(", to {to:.200}")).unwrap_or_default();
                let error = Error::permanent(format!("{url:.200}: it answered {status}{to}"));
                report.remark(|| error.message.clone());
                let help = "no redirect is followed; list the URLs that they lead to";
                self.progress.lock().last_problem = Some(error.help(help));
                Ok(Outcome::Elsewhere)
            }
        }
    }
}

pub(super) fn texts<'u>(urls: impl Iterator<Item = &'u [u8]>) -> Vec<String> {
    urls.map(|url| String::from_utf8_lossy(url).into_owned()).collect()
}
