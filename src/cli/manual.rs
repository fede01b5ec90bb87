//! `preheat completions` and `preheat man`

use std::io::Write;
use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;

use super::{Arguments, Exit, Stop};
use crate::config::reference;
use crate::model::Error;

pub(super) fn completions(shell: Shell) -> Exit {
    // The generator panics at a reader that has gone away.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "preheat", &mut script);
    _ = std::io::stdout().write_all(&script);
    Exit::Done
}

pub(super) fn man(folder: &Path) -> Result<Exit, Stop> {
    std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(Arguments::command(), folder))
        .map_err(|error| {
            Error::permanent(format!("cannot write to {}: {error}", folder.display()))
        })?;
    Ok(Exit::Done)
}

pub(super) fn schema(as_markdown: bool) -> Exit {
    let text =
        if as_markdown { reference::markdown() } else { format!("{:#}\n", reference::schema()) };
    _ = std::io::Write::write_all(&mut std::io::stdout(), text.as_bytes());
    Exit::Done
}
