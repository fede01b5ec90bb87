//! From a changed row to the keys of one job.

use crate::model::{Template, Touched};

/// What the log has of one column of a row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Datum {
    /// Its text has been appended, as a query would return it.
    Written,
    Null,
    /// The log leaves it out. In a new row, that means that it has not changed.
    Absent,
    /// Only a query could tell its text.
    Opaque,
}

/// A row before or after a change. `C` is how a database tells a column.
pub(super) trait Image<C> {
    fn write(&self, column: &C, out: &mut Vec<u8>) -> Datum;
}

/// One job's interest in one table.
#[derive(Clone)]
pub(super) struct Tap<C> {
    /// The job's place among those that follow the source.
    pub job: usize,
    pub effect: Effect,
    pub columns: Vec<C>,
}

#[derive(Clone, Debug)]
pub(super) enum Effect {
    /// A row touches the key that it had, and the one that it has.
    Keys(Template),
    /// Its items may have come to be members.
    Items(Template),
    /// Every row is a member, so only a new item matters.
    NewItems(Template),
    Whole,
    /// If the row goes or its columns change, other rows do too, and the log does not show that.
    Cascade,
}

impl<C> Tap<C> {
    pub fn whole(job: usize) -> Self {
        Self { job, effect: Effect::Whole, columns: Vec::new() }
    }

    /// The same by other means to tell its columns, if there is one for each.
    pub fn map<D>(&self, find: impl Fn(&C) -> Option<D>) -> Tap<D> {
        match self.columns.iter().map(find).collect() {
            Some(columns) => Tap { job: self.job, effect: self.effect.clone(), columns },
            None => Tap::whole(self.job),
        }
    }

    /// An insert has no `old` row, and a delete no `new` one.
    pub fn note<I: Image<C>>(&self, old: Option<&I>, new: Option<&I>, all: &mut [Touched]) {
        let touched = &mut all[self.job];
        let literals = match &self.effect {
            _ if touched.keys().is_none() => return,
            Effect::Whole => return touched.note_whole(),
            Effect::Cascade => &[][..],
            Effect::Keys(name) | Effect::Items(name) | Effect::NewItems(name) => name.literals(),
        };
        let before = old.map(|old| self.name(literals, old, None));
        let after = new.map(|new| self.name(literals, new, old));
        let is_same = before == after && before != Some(Err(Datum::Opaque));
        let names = match &self.effect {
            Effect::Cascade if before.is_none() || is_same => return,
            Effect::Cascade => return touched.note_whole(),
            Effect::NewItems(_) if is_same => return,
            Effect::NewItems(_) => [None, after],
            Effect::Items(_) => [before.filter(|name| name.is_ok() && !is_same), after],
            _ => [before.filter(|_| !is_same), after],
        };
        for name in names.into_iter().flatten() {
            match name {
                Ok(name) => touched.note(&name),
                Err(Datum::Null) => {}
                Err(_) => touched.note_whole(),
            }
        }
    }

    /// The columns of `row` between the `literals`, or why it has no such name.
    fn name<I: Image<C>>(
        &self,
        literals: &[String],
        row: &I,
        old: Option<&I>,
    ) -> Result<Vec<u8>, Datum> {
        let mut literals = literals.iter().map(String::as_bytes);
        let mut name = Vec::with_capacity(48);
        for column in &self.columns {
            name.extend_from_slice(literals.next().unwrap_or(b"\0"));
            let datum = match (row.write(column, &mut name), old) {
                (Datum::Absent, Some(old)) => old.write(column, &mut name),
                (datum, _) => datum,
            };
            if datum != Datum::Written {
                return Err(datum);
            }
        }
        name.extend_from_slice(literals.next().unwrap_or_default());
        Ok(name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A letter for each column: `-` is NULL, `.` is absent and `?` is opaque.
    impl Image<usize> for &str {
        fn write(&self, column: &usize, out: &mut Vec<u8>) -> Datum {
            match self.as_bytes()[*column] {
                b'-' => Datum::Null,
                b'.' => Datum::Absent,
                b'?' => Datum::Opaque,
                letter => {
                    out.push(letter);
                    Datum::Written
                }
            }
        }
    }

    #[test]
    fn a_change_touches_the_names_before_and_after_it_or_else_the_whole_job() {
        let name: Template = "{a}:{b}".parse().unwrap();
        let effects = [
            Effect::Keys(name.clone()),
            Effect::Items(name.clone()),
            Effect::NewItems(name),
            Effect::Cascade,
        ];
        for (old, new, expected) in [
            (None, Some("ab"), ["a:b", "a:b", "a:b", ""]),
            (Some("ab"), None, ["a:b", "a:b", "", "whole"]),
            (Some("ab"), Some("a."), ["a:b", "a:b", "", ""]),
            (Some("ab"), Some(".c"), ["a:b a:c", "a:b a:c", "a:c", "whole"]),
            (Some("a-"), Some("ab"), ["a:b", "a:b", "a:b", "whole"]),
            (Some("a."), Some("ab"), ["whole", "a:b", "a:b", "whole"]),
            (Some("a?"), Some("a?"), ["whole", "whole", "whole", "whole"]),
        ] {
            let touched = effects.clone().map(|effect| {
                let mut all = [Touched::default()];
                Tap { job: 0, effect, columns: vec![0, 1] }.note(
                    old.as_ref(),
                    new.as_ref(),
                    &mut all,
                );
                let keys =
                    all[0].keys().map(|keys| std::collections::BTreeSet::from_iter(keys.clone()));
                keys.map_or("whole".into(), |keys| Vec::from_iter(keys).join(" "))
            });
            assert_eq!(touched, expected, "{old:?} to {new:?}");
        }
    }
}
