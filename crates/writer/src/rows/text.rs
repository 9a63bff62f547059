//! Lets a source say how it writes values as text.

use deltalake::arrow::array::{Array, ArrayRef};
use deltalake::arrow::error::ArrowError;
use waldelta_model::ColumnType;

/// A column of values, and the rows whose text it does not hold exactly.
type Parsed = (ArrayRef, Vec<usize>);
type Parse = fn(&ColumnType, &[Option<&[u8]>]) -> Result<Parsed, ArrowError>;
type Print = fn(&dyn Array, usize, &mut Vec<u8>) -> Result<(), ArrowError>;

/// How a source writes values as text.
///
/// The writer needs text for two jobs only. A retained row whose column gets another type or a mask
/// must end up as it would if the source sent it now, and an erasure names its value as text.
#[derive(Clone, Copy)]
pub struct TextFormat {
    /// Reads texts as one column of a type, in which None is NULL. It also returns the rows whose
    /// text the type cannot hold exactly. Those have NULL, or the nearest value.
    pub parse: Parse,
    /// Appends the text of the value in one row of a column. The value is not NULL.
    pub print: Print,
}
