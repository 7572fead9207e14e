//! Parsing a mirror's parameter into a plan.

use super::keys::{Checked, Keys};
use super::plan::{Id, Kind, Plan, Queue, Source, Target};
use crate::client::Uri;
use lockstep_actors::plugin::Parameter;

pub(super) fn plan(parameter: &Parameter) -> Checked<Plan> {
    let mut keys = Keys::of(parameter)?;
    let (source_uris, name, copy) = (keys.uris("src-uri"), keys.required_name("src-queue"), keys.name("dest-queue")?);
    let pace = keys.pace(&["src-prefetch-count"])?;
    keys.finish()?;
    let (source_uris, name) = (source_uris?, name?);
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
