//! A consumer of one topic, whose partitions we assign ourselves. It joins no group.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{CommitMode, Consumer, ConsumerContext};
use rdkafka::error::{IsError, KafkaError, RDKafkaErrorCode};
use rdkafka::{ClientConfig, ClientContext, Offset, TopicPartitionList, bindings};

use super::queue::{Message, Queue};
use crate::definition::KafkaInput;
use crate::error::{Error, Result};

const ANSWER_WITHIN: Duration = Duration::from_secs(5);
const MOST_PARTITIONS: usize = 4096;
/// In one look. The client does not say whether more are waiting.
const MOST_EVENTS: usize = 100;
/// Exactly once depends on these.
const FIXED: [(&str, &str); 5] = [
    ("isolation.level", "read_committed"),
    ("auto.offset.reset", "error"),
    ("enable.auto.commit", "false"),
    ("enable.partition.eof", "false"),
    ("allow.auto.create.topics", "false"),
];
const DEFAULTS: [(&str, &str); 7] = [
    ("client.id", "waldelta"),
    ("check.crcs", "true"),
    ("enable.metrics.push", "false"),
    ("fetch.queue.backoff.ms", "10"),
    ("fetch.wait.max.ms", "100"),
    // This also bounds one fetch, behind which each other request waits.
    ("queued.max.messages.kbytes", "8192"),
    ("reconnect.backoff.max.ms", "2000"),
];

/// An offset for each partition.
pub(super) type Offsets = BTreeMap<i32, i64>;

/// Remembers why a connection failed, which the failed request itself does not say.
#[derive(Default)]
struct Context(Mutex<String>);

impl ClientContext for Context {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(facility, "{message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        if error.rdkafka_error_code() != Some(RDKafkaErrorCode::AllBrokersDown) {
            *self.0.lock().unwrap_or_else(PoisonError::into_inner) = format!(" ({reason})");
        }
    }
}

impl ConsumerContext for Context {}

pub(super) struct Client {
    queue: Queue<Context>,
    topic: String,
}

impl Client {
    pub(super) fn new(input: &KafkaInput, group: &str) -> Result<Self> {
        let refused = |key: &str, why: &str| {
            Error::Stopped(format!("kafka.options has {key:?}, {why}. Correct or remove it"))
        };
        if let Some((key, _)) =
            FIXED.iter().find(|(key, _)| input.options.keys().any(|own| own.ends_with(key)))
        {
            return Err(refused(key, "which waldelta sets itself"));
        }
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &input.brokers).set("group.id", group);
        let own = input.options.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        config.extend(
            DEFAULTS
                .into_iter()
                .chain(own)
                .chain(FIXED)
                .map(|(key, value)| (key.to_owned(), value.to_owned())),
        );
        let consumer =
            config.create_with_context(Context::default()).map_err(|error| match error {
                // The error itself has the value, which may be a password.
                KafkaError::ClientConfig(_, _, key, _) => {
                    refused(&key, "which librdkafka does not know, or not with that value")
                }
                other => Error::Stopped(format!("kafka.options are not usable: {other}")),
            })?;
        Ok(Self { queue: Queue::new(consumer), topic: input.topic.clone() })
    }

    pub(super) fn failed(&self, error: impl std::fmt::Display) -> Error {
        // Reasons arrive as events. This client is given up, so any message that comes instead is read again.
        (0..MOST_EVENTS).for_each(|_| drop(self.queue.consumer().poll(Duration::ZERO)));
        let reason =
            self.queue.consumer().context().0.lock().unwrap_or_else(PoisonError::into_inner);
        Error::Unavailable(format!(
            "cannot read the topic {:?}: {error}{reason}. Check its name, kafka.brokers and kafka.options",
            self.topic
        ))
    }

    pub(super) fn partitions(&self) -> Result<Vec<i32>> {
        let metadata = self
            .queue
            .consumer()
            .fetch_metadata(Some(&self.topic), ANSWER_WITHIN)
            .map_err(|it| self.failed(it))?;
        let topic =
            metadata.topics().first().ok_or_else(|| self.failed("the broker does not know it"))?;
        match (topic.error(), topic.partitions().len()) {
            (Some(code), _) => Err(self.failed(RDKafkaErrorCode::from(code))),
            (None, 0) => Err(self.failed("it has no partitions yet")),
            (None, ..=MOST_PARTITIONS) => Ok(topic.partitions().iter().map(|it| it.id()).collect()),
            (None, count) => Err(Error::Stopped(format!(
                "the topic has {count} partitions, and the limit is {MOST_PARTITIONS}"
            ))),
        }
    }

    /// Zero on a broker that is older than Kafka 2.8. The Rust client has no call for this.
    #[expect(unsafe_code)]
    pub(super) fn topic_id(&self) -> Result<u128> {
        let name = CString::new(&*self.topic).map_err(|it| self.failed(it))?;
        let (client, mut names, mut count) =
            (self.queue.consumer().client().native_ptr(), [name.as_ptr()], 0);
        // SAFETY: `client` and `name` outlive the block. Each pointer is checked before it is read, is not used after
        // its owner has been destroyed, and each owner is destroyed once.
        let id = unsafe {
            let topics = bindings::rd_kafka_TopicCollection_of_topic_names(names.as_mut_ptr(), 1);
            let queue = bindings::rd_kafka_queue_new(client);
            bindings::rd_kafka_DescribeTopics(client, topics, std::ptr::null(), queue);
            let event = bindings::rd_kafka_queue_poll(queue, ANSWER_WITHIN.as_millis() as i32);
            let is_answer = !event.is_null() && !bindings::rd_kafka_event_error(event).is_error();
            let result = if is_answer {
                bindings::rd_kafka_event_DescribeTopics_result(event)
            } else {
                std::ptr::null()
            };
            let all = (!result.is_null())
                .then(|| bindings::rd_kafka_DescribeTopics_result_topics(result, &mut count));
            let topic = all.filter(|_| count == 1).map(|all| *all);
            let topic = topic.filter(|&it| bindings::rd_kafka_TopicDescription_error(it).is_null());
            let id = topic.map(|it| bindings::rd_kafka_TopicDescription_topic_id(it)).map(|id| {
                let high = bindings::rd_kafka_Uuid_most_significant_bits(id) as u64;
                u128::from(high) << 64
                    | u128::from(bindings::rd_kafka_Uuid_least_significant_bits(id) as u64)
            });
            if !event.is_null() {
                bindings::rd_kafka_event_destroy(event);
            }
            bindings::rd_kafka_queue_destroy(queue);
            bindings::rd_kafka_TopicCollection_destroy(topics);
            id
        };
        id.ok_or_else(|| self.failed("the broker does not describe it"))
    }

    fn list(&self, offsets: impl IntoIterator<Item = (i32, Offset)>) -> Result<TopicPartitionList> {
        let mut list = TopicPartitionList::new();
        for (partition, offset) in offsets {
            list.add_partition_offset(&self.topic, partition, offset)
                .map_err(|it| self.failed(it))?;
        }
        Ok(list)
    }

    fn known(list: &TopicPartitionList) -> Offsets {
        let offset =
            |it: &rdkafka::topic_partition_list::TopicPartitionListElem<'_>| match it.offset() {
                Offset::Offset(offset) if it.error().is_ok() => Some((it.partition(), offset)),
                _ => None,
            };
        list.elements().iter().filter_map(offset).collect()
    }

    /// The offsets at the beginning, at the end, or at a time. A partition with no record since a time is left out.
    pub(super) fn offsets_at(&self, partitions: &[i32], at: Offset) -> Result<Offsets> {
        let asked = self.list(partitions.iter().map(|&partition| (partition, at)))?;
        let found = self
            .queue
            .consumer()
            .offsets_for_times(asked, ANSWER_WITHIN)
            .map_err(|it| self.failed(it))?;
        found.elements().iter().try_for_each(|it| it.error()).map_err(|it| self.failed(it))?;
        let known = Some(Self::known(&found))
            .filter(|all| all.len() == partitions.len() || matches!(at, Offset::Offset(_)));
        known.ok_or_else(|| self.failed("the broker does not give its offsets"))
    }

    /// Reads these partitions too.
    pub(super) fn assign(&self, offsets: &Offsets) -> Result<()> {
        let name = CString::new(&*self.topic).map_err(|it| self.failed(it))?;
        for &partition in offsets.keys() {
            self.queue
                .add(&name, partition)
                .ok_or_else(|| self.failed("a partition has no queue"))?;
        }
        let list = self.list(
            offsets.iter().map(|(&partition, &offset)| (partition, Offset::Offset(offset))),
        )?;
        self.queue.consumer().incremental_assign(&list).map_err(|it| self.failed(it))
    }

    /// The client mends a lost connection by itself.
    fn judge(&self, error: KafkaError) -> Result<()> {
        use RDKafkaErrorCode::{AllBrokersDown, BrokerTransportFailure};
        match error {
            KafkaError::MessageConsumption(AllBrokersDown | BrokerTransportFailure) => Ok(()),
            other => Err(self.failed(other)),
        }
    }

    /// Looks at the events that concern no single partition.
    pub(super) fn check(&self) -> Result<()> {
        let mut events =
            (0..MOST_EVENTS).filter_map(|_| self.queue.consumer().poll(Duration::ZERO));
        events.try_for_each(|event| match event {
            Ok(_) => Err(self.failed("a message has come out of its turn")),
            Err(error) => self.judge(error),
        })
    }

    /// Returns once it has `most`, or else after `patience`.
    pub(super) fn take(&self, most: usize, patience: Duration) -> Result<Vec<Message<'_>>> {
        let mut all = self.queue.take(most, patience);
        for (code, reason) in all.iter().filter_map(|it| Some((it.error()?, it.value()))) {
            let error = KafkaError::MessageConsumption(code);
            let reason = String::from_utf8_lossy(reason.unwrap_or_default());
            self.queue.consumer().context().error(error.clone(), &reason);
            self.judge(error)?;
        }
        all.retain(|it| it.error().is_none());
        Ok(all)
    }

    /// These are past the markers of transactions too, which are no messages.
    pub(super) fn positions(&self) -> Offsets {
        self.queue.consumer().position().as_ref().map(Self::known).unwrap_or_default()
    }

    /// Only so that Kafka's own tools show the lag. Nothing reads these back.
    pub(super) fn show(&self, offsets: &Offsets) {
        if let Ok(list) = self
            .list(offsets.iter().map(|(&partition, &offset)| (partition, Offset::Offset(offset))))
        {
            let _ = self.queue.consumer().commit(&list, CommitMode::Async);
        }
    }
}
