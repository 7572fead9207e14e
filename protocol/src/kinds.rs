//! Enums whose variants have numbers, so that a later version can add one without changing the bytes of the others.
//!
//! A value is its variant's number in one byte, and then its content. A single unnamed field takes all the remaining
//! bytes, and named fields each stand behind a length. A field is another such enum, or anything that rkyv archives.
//!
//! A released variant never changes, and its number is never used again. One that came after
//! [`BASE_VERSION`](crate::BASE_VERSION) says so with `since`, and is not written until that version is on.

use crate::Unreadable;
use crate::archive::{Cursor, Decode, Encode, Malformed, put_long_with};

macro_rules! kinds {
    ($(
        $(#[$meta:meta])*
        pub enum $name:ident {$(
            $(#[doc = $doc:literal])*
            $(#[cfg($cfg:meta)])?
            $variant:ident
            $(($inner:ty))?
            $({ $($(#[doc = $field_doc:literal])* $field:ident: $type:ty),* $(,)? })?
            = $kind:literal $(since $since:literal)?,
        )*}
    )*) => {$(
        $(#[$meta])*
        pub enum $name {$(
            $(#[doc = $doc])*
            $(#[cfg($cfg)])?
            $variant $(($inner))? $({ $($(#[doc = $field_doc])* $field: $type),* })?,
        )*}

        impl $crate::archive::Encode for $name {
            fn encode_into(&self, out: &mut Vec<u8>) {
                match self {$(
                    $(#[cfg($cfg)])?
                    Self::$variant $(($crate::kinds::kinds!(@name inner $inner)))? $({ $($field),* })? => {
                        out.push($kind);
                        $(<$inner as $crate::archive::Encode>::encode_into(inner, out);)?
                        $($($crate::kinds::put_field(out, $field);)*)?
                    }
                )*}
            }

            fn version(&self) -> u32 {
                match self {$(
                    $(#[cfg($cfg)])?
                    Self::$variant $(($crate::kinds::kinds!(@name inner $inner)))? $({ $($field),* })? => {
                        $crate::BASE_VERSION
                            $(.max($since))?
                            $(.max(<$inner as $crate::archive::Encode>::version(inner)))?
                            $($(.max($crate::archive::Encode::version($field)))*)?
                    }
                )*}
            }
        }

        impl $crate::archive::Decode for $name {
            fn decode(bytes: &[u8]) -> Result<Self, $crate::Unreadable> {
                let input = &mut $crate::archive::Cursor(bytes);
                let value = match input.u8()? {
                    $(
                        $(#[cfg($cfg)])?
                        $kind => Self::$variant
                            $((<$inner as $crate::archive::Decode>::decode(std::mem::take(&mut input.0))?))?
                            $({ $($field: $crate::archive::Decode::decode(input.long()?)?),* })?,
                    )*
                    kind => return Err($crate::Unreadable::UnknownKind { of: stringify!($name), kind }),
                };
                $crate::kinds::expect_end(input).map(|()| value)
            }
        }

        impl $crate::archive::Encode for Box<$name> {
            fn encode_into(&self, out: &mut Vec<u8>) {
                <$name as $crate::archive::Encode>::encode_into(self, out);
            }

            fn version(&self) -> u32 {
                <$name as $crate::archive::Encode>::version(self)
            }
        }

        impl $crate::archive::Decode for Box<$name> {
            fn decode(bytes: &[u8]) -> Result<Self, $crate::Unreadable> {
                <$name as $crate::archive::Decode>::decode(bytes).map(Box::new)
            }
        }
    )*};
    // A repetition has to mention one of its variables, which a binding's name alone would not.
    (@name $name:ident $type:ty) => { $name };
}

pub(crate) use kinds;

/// A list of values that have kinds, each behind a length.
#[derive(Clone, Debug, PartialEq)]
pub struct List<T>(pub Vec<T>);

impl<T: Encode> Encode for List<T> {
    fn encode_into(&self, out: &mut Vec<u8>) {
        self.0.iter().for_each(|item| put_field(out, item));
    }

    fn version(&self) -> u32 {
        self.0.iter().map(T::version).fold(crate::BASE_VERSION, u32::max)
    }
}

impl<T: Decode> Decode for List<T> {
    fn decode(bytes: &[u8]) -> Result<Self, Unreadable> {
        let (mut input, mut items) = (Cursor(bytes), Vec::new());
        while !input.0.is_empty() {
            items.push(T::decode(input.long()?)?);
        }
        Ok(Self(items))
    }
}

pub(crate) fn put_field(out: &mut Vec<u8>, value: &impl Encode) {
    put_long_with(out, |out| value.encode_into(out));
}

pub(crate) fn expect_end(input: &Cursor) -> Result<(), Unreadable> {
    if input.0.is_empty() { Ok(()) } else { Err(Malformed("record: stray bytes at its end").into()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    mod old {
        crate::kinds::kinds! {
            #[derive(Debug, PartialEq)]
            pub enum Order {
                Stop = 1,
                Move { name: String, distance: u16 } = 2,
            }
        }
    }

    kinds! {
        #[derive(Debug, PartialEq)]
        pub enum Order {
            Large([u64; 8]) = 3 since 7,
            Move { name: String, distance: u16 } = 2,
            Stop = 1,
            Repeat(Box<Order>) = 4,
        }
    }

    #[test]
    fn a_new_variant_changes_no_byte_of_the_others_and_an_old_reader_names_it() {
        let moved = Order::Move { name: "a name that is not stored inline".into(), distance: 9 };
        let old = old::Order::decode(&moved.encode()).unwrap();
        assert_eq!((old.encode(), Order::Stop.encode()), (moved.encode(), old::Order::Stop.encode()));
        assert_eq!(Order::decode(&old.encode()), Ok(moved));

        let large = Order::Large([1; 8]);
        assert_eq!(old::Order::decode(&large.encode()), Err(Unreadable::UnknownKind { of: "Order", kind: 3 }));
        assert!(matches!(Order::decode(&[1, 0]), Err(Unreadable::Malformed(_))));
        assert_eq!((Order::Stop.version(), List(vec![Order::Repeat(large.into())]).version()), (2, 7));
    }
}
