//! An exchange's bindings that have selectors, in an index that finds a message's matches without trying most others.
//!
//! Most selectors ask for a field to equal something. Such a binding is kept under each value that it asks for.

use super::Steps;
use crate::Name;
use crate::checkpoint::Target;
use crate::machine::collections::SharedMap;
use crate::message::Table;
use crate::selector::{Condition, Field, Fields};
use std::sync::Arc;

/// So many units of a selector's work are one step of routing.
const WORK_PER_STEP: u64 = 4;

/// A binding's key, target and arguments.
type Bound = Arc<(Name, Target, Table)>;

#[derive(Clone, Debug, Default)]
pub(super) struct Selective {
    bindings: SharedMap<Bound, Arc<Condition>>,
    /// The bindings by the key under which they are looked up, and by the hash of a value that they ask for, if any.
    index: SharedMap<(Name, Option<u64>, Bound), Arc<Condition>>,
    /// For each key, how many bindings ask for a value of each field.
    fields: SharedMap<(Name, Option<Field>), u32>,
}

/// The field that the condition is indexed by, and the hashes of its values.
fn index_of(condition: &Condition) -> (Option<Field>, Vec<Option<u64>>) {
    let requirement = condition.requirement();
    requirement
        .map_or((None, vec![None]), |(field, hashes)| (Some(field.clone()), hashes.into_iter().map(Some).collect()))
}

impl Selective {
    pub fn is_empty(&self) -> bool {
        self.bindings.is_empty()
    }

    pub fn bindings(&self) -> impl Iterator<Item = &(Name, Target, Table)> {
        self.bindings.keys().map(|binding| &**binding)
    }

    pub fn has_key(&self, key: &[u8]) -> bool {
        !self.is_empty() && self.fields_of(key).next().is_some()
    }

    pub fn insert(&mut self, key: &Name, binding: (Name, Target, Table), condition: Condition) {
        let ((field, hashes), binding, condition) = (index_of(&condition), Arc::new(binding), Arc::new(condition));
        if self.bindings.insert(binding.clone(), condition.clone()).is_none() {
            self.fields.count_in((key.clone(), field));
            for hash in hashes {
                self.index.insert((key.clone(), hash, binding.clone()), condition.clone());
            }
        }
    }

    /// Returns whether there was such a binding.
    pub fn remove(&mut self, key: &Name, binding: &(Name, Target, Table)) -> bool {
        let Some(condition) = self.bindings.remove(binding) else { return false };
        let ((field, hashes), binding) = (index_of(&condition), Arc::new(binding.clone()));
        self.fields.count_out(&(key.clone(), field));
        hashes.into_iter().for_each(|hash| _ = self.index.remove(&(key.clone(), hash, binding.clone())));
        true
    }

    fn fields_of<'a, 'k>(&'a self, key: &'k [u8]) -> impl Iterator<Item = &'a Option<Field>> + use<'a, 'k> {
        let onward = self.fields.iter_from(move |(other, _)| **other < *key);
        onward.map_while(move |((other, field), _)| (**other == *key).then_some(field))
    }

    /// Reports the targets of the key's bindings that match. With no fields all do, as in version 1.
    pub fn matches<'a>(
        &'a self,
        key: &[u8],
        fields: Option<&Fields>,
        steps: &mut Steps,
        found: &mut impl FnMut(&'a Target),
    ) {
        let from = |hash| self.index.iter_from(move |(other, first, _)| (&**other, *first) < (key, hash));
        let Some(fields) = fields else {
            return from(None).take_while(|((other, ..), _)| **other == *key).for_each(|((.., it), _)| found(&it.1));
        };
        for field in self.fields_of(key) {
            steps.look_up(1);
            let Some(hash) = field.as_ref().map_or(Some(None), |field| fields.get(field).key().map(Some)) else {
                continue;
            };
            for ((.., binding), condition) in
                from(hash).take_while(|((other, same, _), _)| (&**other, *same) == (key, hash))
            {
                let mut work = WORK_PER_STEP;
                if steps.are_spent() {
                    return;
                } else if condition.matches(fields, &mut work) {
                    found(&binding.1);
                }
                steps.taken += work / WORK_PER_STEP;
            }
        }
    }
}
