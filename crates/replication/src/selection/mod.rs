//! Which source tables the configuration selects, and what a user should know of them.

pub mod advice;
mod describe;
mod preflight;
mod selector;
mod unwritten;

pub use self::describe::{Found, Members, check_left_out_parts, describe_wanted};
pub use self::preflight::{
    Problem, SelectedTable, check_folders, check_options, describe_resolved, describe_selected,
    resolve,
};
pub use self::selector::{Pattern, Resolved, Selector, Wanted};
pub use self::unwritten::{Departure, departures, still_in_lake};
