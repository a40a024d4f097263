//! AWS's event-stream framing.

use bytes::{BufMut, Bytes};

const STRING: u8 = 7;

pub fn payload_part(payload: &[u8]) -> Bytes {
    let headers = [
        (":event-type", "PayloadPart"),
        (":content-type", "application/octet-stream"),
        (":message-type", "event"),
    ];
    let headers_length: usize = headers.iter().map(|(n, value)| 4 + n.len() + value.len()).sum();
    let length = 16 + headers_length + payload.len();
    let mut frame = Vec::with_capacity(length);
    frame.put_u32(length as u32);
    frame.put_u32(headers_length as u32);
    frame.put_u32(crc32fast::hash(&frame));
    for (name, value) in headers {
        frame.put_u8(name.len() as u8);
        frame.put_slice(name.as_bytes());
        frame.put_u8(STRING);
        frame.put_u16(value.len() as u16);
        frame.put_slice(value.as_bytes());
    }
    frame.put_slice(payload);
    frame.put_u32(crc32fast::hash(&frame));
    frame.into()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_frame_equals_one_that_botocore_parses() {
        let expected = "0000006b00000059997770650b3a6576656e742d7479706507000b5061796c6f6164506172\
                        740d3a636f6e74656e742d747970650700186170706c69636174696f6e2f6f637465742d73\
                        747265616d0d3a6d6573736167652d747970650700056576656e746869f0e10a16";
        let frame = super::payload_part(b"hi");
        assert_eq!(frame.iter().map(|byte| format!("{byte:02x}")).collect::<String>(), expected);
    }
}
