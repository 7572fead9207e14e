//! Writing the packets that the broker sends.

use super::packet::kind;
use super::properties::property;
use super::{Failure, Reason};

pub struct Writer<'a>(pub &'a mut Vec<u8>);

impl Writer<'_> {
    #[inline]
    pub fn u8(&mut self, number: u8) -> &mut Self {
        self.raw(&[number])
    }

    #[inline]
    pub fn u16(&mut self, number: u16) -> &mut Self {
        self.raw(&number.to_be_bytes())
    }

    pub fn u32(&mut self, number: u32) -> &mut Self {
        self.raw(&number.to_be_bytes())
    }

    #[inline]
    pub fn varint(&mut self, mut number: u32) -> &mut Self {
        while number >= 0x80 {
            self.0.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.u8(number as u8)
    }

    /// Writes a string or binary data, which has to be shorter than 64 KiB.
    #[inline]
    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.u16(bytes.len() as u16).raw(bytes)
    }

    #[inline]
    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    /// Writes what `fill` writes behind its length, to which `more` is added.
    #[inline]
    fn sized(&mut self, more: usize, fill: impl FnOnce(&mut Writer)) -> &mut Self {
        let start = self.0.len();
        fill(self);
        let end = self.0.len();
        self.varint((end - start + more) as u32);
        let length_bytes = self.0.len() - end;
        self.0[start..].rotate_right(length_bytes);
        self
    }

    /// Writes properties, unless the version has none.
    #[inline]
    pub fn properties(&mut self, version: u8, fill: impl FnOnce(&mut Writer)) -> &mut Self {
        if version < 5 { self } else { self.sized(0, fill) }
    }
}

/// Writes a packet that ends with this payload.
#[inline]
pub fn put_packet(out: &mut Vec<u8>, first: u8, payload: &[u8], fill: impl FnOnce(&mut Writer)) {
    Writer(out).u8(first).sized(payload.len(), fill).raw(payload);
}

/// Writes a PUBACK, a PUBREC, a PUBREL or a PUBCOMP.
#[inline]
pub fn put_ack(out: &mut Vec<u8>, version: u8, kind: u8, id: u16, reason: Reason) {
    match reason {
        Reason(code @ 1..) if version == 5 => Writer(out).u8(kind).u8(3).u16(id).u8(code),
        _ => Writer(out).u8(kind).u8(2).u16(id),
    };
}

/// Writes a SUBACK or an UNSUBACK. Before MQTT 5 the first has one code for every failure, and the second has no codes.
pub fn put_results(out: &mut Vec<u8>, version: u8, kind: u8, id: u16, reasons: &[Reason]) {
    let code = |reason: &Reason| if version < 5 { reason.0.min(Reason::UNSPECIFIED.0) } else { reason.0 };
    let codes = Vec::from_iter(reasons.iter().map(code).filter(|_| version == 5 || kind == kind::SUBACK));
    put_packet(out, kind, &codes, |fields| _ = fields.u16(id).properties(version, |_| {}));
}

pub fn put_connack(out: &mut Vec<u8>, version: u8, is_present: bool, reason: Reason, fill: impl FnOnce(&mut Writer)) {
    if let Some(code) = if version < 5 { reason.return_code() } else { Some(reason.0) } {
        let flags = u8::from(is_present && version > 3);
        put_packet(out, kind::CONNACK, &[], |fields| _ = fields.u8(flags).u8(code).properties(version, fill));
    }
}

/// Writes why a connection ends, as far as the version has a way to say that. The text is left out past `bytes_max`.
pub fn put_failure(out: &mut Vec<u8>, version: u8, is_connected: bool, bytes_max: usize, failure: &Failure) {
    const OTHER_BYTES_MAX: usize = 12;
    let text = failure.text[..failure.text.floor_char_boundary(1024)].replace('\0', " ");
    let explain = |properties: &mut Writer| {
        if text.len() + OTHER_BYTES_MAX <= bytes_max {
            properties.u8(property::REASON_STRING).bytes(text.as_bytes());
        }
    };
    if !is_connected {
        let is_absent =
            [Reason::SHUTTING_DOWN, Reason::TAKEN_OVER, Reason::KEEP_ALIVE_TIMEOUT].contains(&failure.reason);
        put_connack(out, version, false, if is_absent { Reason::UNAVAILABLE } else { failure.reason }, explain);
    } else if version == 5 {
        put_packet(out, kind::DISCONNECT, &[], |fields| _ = fields.u8(failure.reason.0).properties(version, explain));
    }
}
