//! Configurations as a user writes them, and the settings or the message that each one gives.

mod accepted;
mod files;
mod refused;
mod tables;

use super::sources::Sources;
use super::{Configuration, resolve};
use crate::arguments::Location;

/// No message may contain this.
const SECRET: &str = "s3cret";
const SOURCE: &str = "postgres://app@db/shop";
const NO_FLAGS: Location = Location { config: None, source: None, lake: None };

type Variables<'a> = &'a [(&'a str, &'a str)];

/// The two flags that are enough for a configuration.
fn flags() -> Location {
    Location { config: None, source: Some(SOURCE.into()), lake: Some("lake".into()) }
}

fn load_from(file: &str, variables: Variables, flags: Location) -> Result<Configuration, String> {
    let variables = variables.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    resolve(&Sources { file: file.into(), variables, flags }).map_err(|error| error.to_string())
}

#[track_caller]
fn accept(file: &str) -> Configuration {
    load_from(file, &[], flags()).unwrap_or_else(|message| panic!("{file}: {message}"))
}

#[track_caller]
fn refusal_from(file: &str, variables: Variables, flags: Location) -> String {
    let Err(message) = load_from(file, variables, flags) else {
        panic!("accepted: {file} {variables:?}");
    };
    assert!(!message.contains(SECRET), "{message}");
    message
}

#[track_caller]
fn refusal(file: &str) -> String {
    refusal_from(file, &[], flags())
}
