//! A stream's offsets and its readers' lags, as the API and the metrics show them.

use lockstep_actors::operator::Answers;
use lockstep_protocol::machine::{QueueInfo, Stream};
use lockstep_protocol::peer::NodeReport;
use lockstep_protocol::{GroupId, QueueId};
use serde_json::{Value, json};
use std::collections::BTreeMap;

/// The readers of each stream on the nodes that answer: their number, and the lowest of their offsets.
#[derive(Default)]
pub(super) struct Readers(BTreeMap<QueueId, (u64, u64)>);

impl Readers {
    pub fn of(nodes: &Answers<NodeReport>, group: GroupId) -> Self {
        let (mut all, reports) = (BTreeMap::new(), nodes.iter().filter_map(|(_, report)| report.as_ref()));
        for ((_, stream), (count, offset)) in reports.flat_map(|it| &it.readers).filter(|((of, _), _)| *of == group) {
            let (sum, lowest) = all.entry(*stream).or_insert((0, u64::MAX));
            (*sum, *lowest) = (*sum + count, *offset.min(lowest));
        }
        Self(all)
    }

    /// Counts a stream's readers as its consumers, since the machine does not know them.
    pub fn added_to(&self, info: QueueInfo) -> QueueInfo {
        QueueInfo { consumers: self.0.get(&info.id).map_or(info.consumers, |(count, _)| *count), ..info }
    }

    /// The lag of the reader that is furthest behind.
    pub fn lag(&self, info: &QueueInfo) -> u64 {
        self.0.get(&info.id).map_or(0, |(_, offset)| lag(info, *offset))
    }
}

/// How many offsets are left for a reader that goes on at this one.
pub(super) fn lag(info: &QueueInfo, offset: u64) -> u64 {
    info.stream.map_or(0, |stream| stream.end.saturating_sub(offset.max(stream.first)))
}

/// The fields that only a stream has.
pub(super) fn describe(info: &QueueInfo, readers: &Readers) -> Value {
    let Some(stream) = info.stream else { return json!({}) };
    let if_any = |value: u64| (stream.messages > 0).then_some(value);
    json!({
        "first_offset": if_any(stream.first),
        "last_offset": if_any(stream.end.saturating_sub(1)),
        "next_offset": stream.next,
        "last_appended_at": (stream.next > 0).then_some(stream.last_time),
        "stream_bytes": stream.bytes,
        "duplicates": stream.duplicates,
        "offset_lag": readers.lag(info),
    })
}

/// What the stream has stored under its readers' and producers' names.
pub(super) fn describe_names(info: &QueueInfo, stream: &Stream) -> Value {
    let offsets = stream.stored_offsets().map(|(name, offset)| {
        json!({ "name": name.to_text(), "offset": offset, "offset_lag": lag(info, offset.saturating_add(1)) })
    });
    let producers = stream.sequences().map(|(name, id)| json!({ "name": name.to_text(), "sequence": id }));
    json!({ "stored_offsets": Value::from_iter(offsets), "producers": Value::from_iter(producers) })
}
