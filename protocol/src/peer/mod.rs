//! What nodes say to each other.
//!
//! On the wire a frame is its length, a CRC of the rest, the length of the head, the head, and then its blobs.
//! Blobs carry entries and bodies, which are neither copied into the head nor out of the frame.

mod authority;
mod forwarded;
mod frame;
mod hello;
mod search;
mod survey;
mod traffic;

pub use authority::*;
pub use forwarded::*;
pub use frame::*;
pub use hello::*;
pub use search::*;
pub use survey::*;
pub use traffic::*;
