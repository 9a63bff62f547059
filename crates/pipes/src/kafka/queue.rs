//! Takes messages from librdkafka many at a time. Its Rust wrapper takes them singly, and reads the clock four times
//! for each.

#![expect(unsafe_code)]

use std::ffi::CStr;
use std::marker::PhantomData;
use std::time::Duration;

use rdkafka::bindings::{self, rd_kafka_message_t, rd_kafka_queue_t};
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{IsError, RDKafkaErrorCode};

/// Has the messages of the partitions that were added to it, and the errors in fetching them. The consumer's own queue
/// will not do: it has other events too, on some of which the batch call aborts the process.
pub(super) struct Queue<C: ConsumerContext> {
    own: *mut rd_kafka_queue_t,
    /// The queue must not outlive this.
    consumer: BaseConsumer<C>,
}

// SAFETY: librdkafka locks a queue in each call.
unsafe impl<C: ConsumerContext> Send for Queue<C> {}
// SAFETY: as above.
unsafe impl<C: ConsumerContext> Sync for Queue<C> {}

impl<C: ConsumerContext> Queue<C> {
    pub(super) fn new(consumer: BaseConsumer<C>) -> Self {
        // SAFETY: the client is alive, and stays so until the queue has been destroyed.
        let own = unsafe { bindings::rd_kafka_queue_new(consumer.client().native_ptr()) };
        Self { own, consumer }
    }

    pub(super) fn consumer(&self) -> &BaseConsumer<C> {
        &self.consumer
    }

    /// Call before the partition is assigned. None if librdkafka refuses.
    pub(super) fn add(&self, topic: &CStr, partition: i32) -> Option<()> {
        let client = self.consumer.client().native_ptr();
        // SAFETY: the handle is checked before it is used, and is destroyed once. The forwarding outlasts it.
        unsafe {
            let handle = bindings::rd_kafka_queue_get_partition(client, topic.as_ptr(), partition);
            (!handle.is_null()).then(|| {
                bindings::rd_kafka_queue_forward(handle, self.own);
                bindings::rd_kafka_queue_destroy(handle);
            })
        }
    }

    /// Returns once it has `most`, or else after `patience`. The consumer's positions are then past all of them.
    pub(super) fn take(&self, most: usize, patience: Duration) -> Vec<Message<'_>> {
        let mut all = vec![std::ptr::null_mut(); most];
        let patience = patience.as_millis().try_into().unwrap_or(i32::MAX);
        // SAFETY: `all` has room for `most`.
        let count = unsafe {
            bindings::rd_kafka_consume_batch_queue(self.own, patience, all.as_mut_ptr(), most)
        };
        all.truncate(count.try_into().unwrap_or(0));
        all.into_iter().map(|it| Message(it, PhantomData)).collect()
    }
}

impl<C: ConsumerContext> Drop for Queue<C> {
    fn drop(&mut self) {
        // SAFETY: no message borrows it now, and the consumer is dropped after this.
        unsafe { bindings::rd_kafka_queue_destroy(self.own) }
    }
}

pub(super) struct Message<'a>(*mut rd_kafka_message_t, PhantomData<&'a ()>);

impl Message<'_> {
    fn fields(&self) -> &rd_kafka_message_t {
        // SAFETY: the message is ours until it is dropped.
        unsafe { &*self.0 }
    }

    /// If there is one, this is no message of the topic, and its value is the reason.
    pub(super) fn error(&self) -> Option<RDKafkaErrorCode> {
        Some(self.fields().err).filter(IsError::is_error).map(Into::into)
    }

    pub(super) fn partition(&self) -> i32 {
        self.fields().partition
    }

    pub(super) fn offset(&self) -> i64 {
        self.fields().offset
    }

    pub(super) fn value(&self) -> Option<&[u8]> {
        let rd_kafka_message_t { payload, len, .. } = *self.fields();
        // SAFETY: the message owns so many bytes there.
        (!payload.is_null()).then(|| unsafe { std::slice::from_raw_parts(payload.cast(), len) })
    }

    pub(super) fn key(&self) -> Option<&[u8]> {
        let rd_kafka_message_t { key, key_len, .. } = *self.fields();
        // SAFETY: the message owns so many bytes there.
        (!key.is_null()).then(|| unsafe { std::slice::from_raw_parts(key.cast(), key_len) })
    }
}

impl Drop for Message<'_> {
    fn drop(&mut self) {
        // SAFETY: it is destroyed only here.
        unsafe { bindings::rd_kafka_message_destroy(self.0) }
    }
}
