//! Parsing a mirror's parameter into a plan.

use super::keys::{self, Checked, PaceKeys, Prefetch};
use super::plan::{Id, Kind, Plan, Queue, Source, Target};
use crate::client::Uri;
use crate::input::{Short, keys_of};
use lockstep_actors::plugin::Parameter;

#[derive(serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
struct MirrorKeys {
    dest_queue: Option<Short>,
    src_prefetch_count: Prefetch,
}

pub(super) fn plan(parameter: &Parameter) -> Checked<Plan> {
    let object = keys::object_of(parameter)?;
    keys::refuse_unknown(&object, &[&["src-uri", "src-queue"], keys_of::<MirrorKeys>(), keys_of::<PaceKeys>()], &[])?;
    let MirrorKeys { dest_queue, src_prefetch_count } = object.read()?;
    let (copy, pace) = (dest_queue.and_then(Short::non_empty), keys::pace(&object, src_prefetch_count)?);
    let (source_uris, name) = (keys::uris(&object, "src-uri", parameter)?, object.name("src-queue")?);
    Ok(Plan {
        id: Id::of(Kind::Mirror, parameter),
        parameter: parameter.clone(),
        target: Target::Copy(copy.unwrap_or(name.clone())),
        source: Source::of(Queue { name, arguments: None }),
        destination_uris: vec![Uri::here()],
        rewrite: Default::default(),
        source_uris,
        pace,
    })
}
