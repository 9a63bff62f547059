/// What must happen after an error. It decides both the retry policy and the exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    /// Trying again may help.
    Transient,
    /// The command line or the configuration is wrong.
    Usage,
    /// Somebody has to change the source or the lake.
    Operator,
}

/// A library's error and its causes on one line, leaving out causes that the text already has.
pub fn error_chain(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}
