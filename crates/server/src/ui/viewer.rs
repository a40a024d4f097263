//! Swagger UI's files, from the zip archive that a crate vendors.
//!
//! A zip's entry and a gzip file hold the same deflate stream, so a file goes out compressed,
//! straight from the binary, and takes no memory that the plan would have to count.

use std::convert::Infallible;
use std::io::Cursor;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use utoipa_swagger_ui_vendored::SWAGGER_UI_VENDORED;
use zip::{CompressionMethod, ZipArchive};

/// A `const` may be copied into the binary wherever it is used.
static ARCHIVE: &[u8] = SWAGGER_UI_VENDORED;
/// RFC 1952: deflate, with no name or time, from an unknown system.
const GZIP_HEADER: &[u8] = &[0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 255];

pub fn file(name: &str, media: &'static str) -> Response {
    let pieces = gzipped(name).expect("the vendored archive has the file, deflated");
    let headers = [
        (header::CONTENT_TYPE, media),
        (header::CONTENT_ENCODING, "gzip"),
        (header::CACHE_CONTROL, "max-age=3600"),
    ];
    let body = Body::from_stream(futures::stream::iter(pieces.map(Ok::<_, Infallible>)));
    (headers, body).into_response()
}

fn gzipped(name: &str) -> Option<[Bytes; 3]> {
    let mut archive = ZipArchive::new(Cursor::new(ARCHIVE)).ok()?;
    // The top folder is named for the version.
    let ending = format!("/dist/{name}");
    let index = archive.file_names().position(|path| path.is_ok_and(|it| it.ends_with(&ending)))?;
    let entry = archive.by_index_raw(index).ok()?;
    let start = entry.data_start().filter(|_| entry.compression() == CompressionMethod::DEFLATE)?;
    let deflated = &ARCHIVE[start as usize..][..entry.compressed_size() as usize];
    let trailer = [entry.crc32().to_le_bytes(), (entry.size() as u32).to_le_bytes()].concat();
    Some([GZIP_HEADER.into(), deflated.into(), trailer.into()])
}
