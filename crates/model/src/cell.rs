/// One value of one row. It borrows from the buffer in which the row arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell<'a> {
    Null,
    /// An out-of-line (TOAST) value that an update left alone, and that Postgres did not send.
    Unchanged,
    /// Postgres's text form of the value.
    Text(&'a [u8]),
}
