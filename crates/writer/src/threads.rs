//! Runs the store's futures from blocking code, and shares a table's work with one more thread.
//! More threads would need more memory, since each holds a row group or a file's keys.

use std::sync::Mutex;

use crate::error::{WriterError, catch_panic};

pub(crate) fn block_on<F: Future>(future: F) -> F::Output {
    tokio::runtime::Handle::current().block_on(future)
}

/// Runs `other` on a thread of its own, and `own` on this one.
pub(crate) fn side_by_side<A: Send, B>(
    other: impl FnOnce() -> Result<A, WriterError> + Send,
    own: impl FnOnce() -> B,
) -> (Result<A, WriterError>, B) {
    let runtime = tokio::runtime::Handle::current();
    std::thread::scope(|scope| {
        let other = scope.spawn(|| {
            let _runtime = runtime.enter();
            catch_panic(other)
        });
        let own = own();
        (other.join().unwrap_or(Err(WriterError::Abandoned)), own)
    })
}

/// Works through files in no fixed order, until the first failure.
pub(crate) fn two_at_a_time<T: Send>(
    files: Vec<T>,
    work: impl Fn(T) -> Result<(), WriterError> + Sync,
) -> Result<(), WriterError> {
    if files.len() < 2 {
        return files.into_iter().try_for_each(work);
    }
    let queue = Mutex::new(files.into_iter());
    let drain = || {
        let mut files = std::iter::from_fn(|| queue.lock().ok()?.next());
        files.try_for_each(&work).inspect_err(|_| files.for_each(drop))
    };
    let (other, own) = side_by_side(drain, drain);
    // One thread's panic poisons what both share, and the other then only knows that it must stop.
    match own {
        Err(WriterError::Abandoned) => other.and(own),
        own => own.and(other),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_panic_on_the_other_thread_comes_back_with_its_reason() {
        let (other, own) = side_by_side::<(), _>(|| panic!("no such page"), || 1);
        assert!(matches!(other, Err(WriterError::Panicked { reason }) if reason == "no such page"));
        assert_eq!(own, 1);
    }
}
