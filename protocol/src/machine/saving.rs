//! What the parts of a machine share in order to save themselves.

/// How much of a state is saved.
#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    Whole,
    /// Counts stand for all that grows with the number of messages.
    TopologySummary,
}

/// Converts between a struct of the machine and the stored struct that has the same fields. When the machine's gains a
/// field this stops compiling, and the new field needs a record of its own.
macro_rules! stored_as {
    ($own:ident, $stored:path, { $($field:ident),* }) => {
        impl From<$own> for $stored {
            fn from($own { $($field),* }: $own) -> Self {
                Self { $($field: $field.into()),* }
            }
        }

        impl From<$stored> for $own {
            fn from(stored: $stored) -> Self {
                Self { $($field: stored.$field.into()),* }
            }
        }
    };
}

pub(super) use stored_as;
