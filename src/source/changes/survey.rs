//! What a database's catalog and settings mean for the jobs that follow it.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::tap::{Effect, Tap};
use crate::model::{Error, Followed, Job, Route, TableName, closest, columns_named};

#[derive(Debug, PartialEq, Eq)]
pub struct Survey {
    pub findings: Vec<Finding>,
    /// For each job, a hash of what it follows. When that changes, it may have missed changes.
    pub fingerprints: Vec<u64>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Finding {
    /// The job's place. `None` if it is about the server.
    pub job: Option<usize>,
    pub gravity: Gravity,
    pub error: Error,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gravity {
    /// Changes are missed.
    Blinding,
    /// Changes take full runs, although the job says which keys they touch.
    Slowing,
    Advice,
}

impl Finding {
    /// One that keeps every job from following.
    pub fn of_server(error: Error) -> Self {
        Self { job: None, gravity: Gravity::Blinding, error }
    }
}

/// A column of a table. Without a `C`, keys cannot be told or narrowed by it.
pub(super) type Column<C> = (String, Option<C>);

impl Survey {
    pub(super) fn new(jobs: usize) -> Self {
        Self { findings: Vec::new(), fingerprints: vec![0; jobs] }
    }

    /// Why the log cannot be followed at all.
    pub(super) fn obstacle(&self) -> Option<Error> {
        let blocks = |it: &&Finding| it.job.is_none() && it.gravity == Gravity::Blinding;
        self.findings.iter().find(blocks).map(|finding| finding.error.clone())
    }

    pub(super) fn demand(&mut self, is_met: bool, lack: impl ToString, remedy: impl ToString) {
        let error = || Error::permanent(lack.to_string()).help(remedy.to_string());
        self.findings.extend((!is_met).then(error).map(Finding::of_server));
    }

    pub(super) fn report(&mut self, job: usize, gravity: Gravity, lack: String, remedy: String) {
        let finding =
            Finding { job: Some(job), gravity, error: Error::permanent(lack).help(remedy) };
        if !self.findings.contains(&finding) {
            self.findings.push(finding);
        }
    }

    /// Reports that the job follows something that `exists` and is no table, or that does not exist.
    pub(super) fn no_table(&mut self, job: usize, name: &TableName, exists: bool) {
        let (lack, remedy) = match exists {
            true => {
                ("is no table, and so has no changes of its own", "follow the tables that it reads")
            }
            false => (
                "does not exist, or is hidden from this user",
                "check the name, and put its schema before it",
            ),
        };
        self.report(
            job,
            Gravity::Blinding,
            format!("`follow` names `{name}`, which {lack}"),
            remedy.into(),
        );
    }

    /// Reports that the job reads `name` and does not follow it.
    pub(super) fn unfollowed(&mut self, job: usize, name: &TableName, is_view: bool) {
        let (lack, remedy) = match is_view {
            true => (
                "only the changes to tables in `follow` are seen through the view",
                "list all of its tables, each with `columns` if its rows lead to one key",
            ),
            false => ("until a full run, no change is seen to the table", "add it to `follow`"),
        };
        self.report(job, Gravity::Advice, format!("{lack} `{name}`"), remedy.into());
    }

    /// Makes `fact` part of the job's fingerprint.
    pub(super) fn depends_on(&mut self, job: usize, fact: &str) {
        self.fingerprints[job] = xxh3_64_with_seed(fact.as_bytes(), self.fingerprints[job]);
    }

    /// The tap of the job at `place` on a table with these `columns`. A query that `has_view` may
    /// read the table in more ways than it shows.
    pub(super) fn tap<C: Clone>(
        &mut self,
        (place, job): (usize, &Job),
        Followed { table, route }: &Followed,
        columns: &[Column<C>],
        has_view: bool,
    ) -> Tap<C> {
        let route =
            if has_view && matches!(route, Route::Inferred(_)) { &Route::Unknown } else { route };
        self.depends_on(place, &route.template().map(ToString::to_string).unwrap_or_default());
        let costs = format!("each change to `{table}` takes a full run");
        let map = |column: &str| {
            format!(
                "if a column of it holds `{column}`, write {{ table = \"{table}\", columns = {{ {column} = \"…\" }} }}, once for each time that the query reads it"
            )
        };
        let named = job.filter.and(job.value.as_ref()).unwrap_or(&job.key).columns();
        let Some(template) = route.template() else {
            if let (Route::Unknown, Some(first)) = (route, named.first()) {
                let lack = format!("{costs}, since the query does not show which key a row is of");
                self.report(place, Gravity::Advice, lack, map(first));
            }
            return Tap::whole(place);
        };
        let (names, mut found) =
            (Vec::from_iter(columns.iter().map(|(name, _)| name.clone())), Vec::new());
        for (index, name) in template.columns().iter().enumerate() {
            let (gravity, why, remedy) =
                match columns_named(&names, name).first().map(|at| &columns[*at].1) {
                    Some(Some(column)) => {
                        found.push(column.clone());
                        continue;
                    }
                    Some(None) => (
                        Gravity::Advice,
                        format!("no key can be told from its column `{name}`"),
                        "make keys of stored integers, decimals, texts, dates or UUIDs".into(),
                    ),
                    None if matches!(route, Route::Given(_)) => (
                        Gravity::Slowing,
                        format!("it has no column `{name}`"),
                        match closest(name, names.iter().map(String::as_str)) {
                            Some(column) => format!("did you mean `{column}`?"),
                            None => format!("its columns are {}", names.join(", ")),
                        },
                    ),
                    None => (
                        Gravity::Advice,
                        format!("it has no column `{name}`"),
                        map(named.get(index).unwrap_or(name)),
                    ),
                };
            self.report(place, gravity, format!("{costs}, since {why}"), remedy);
            return Tap::whole(place);
        }
        let effect = match route {
            Route::EveryRow(_) => Effect::NewItems,
            _ if job.filter.is_some() => Effect::Items,
            _ => Effect::Keys,
        };
        Tap { job: place, effect: effect(template.clone()), columns: found }
    }
}
