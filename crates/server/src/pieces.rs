//! The body of a whole answer, sent a piece at a time.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};

pub struct Pieces {
    pieces: std::vec::IntoIter<Vec<u8>>,
    bytes_left: u64,
    held: Arc<dyn Send + Sync>,
}

/// A piece on its way to the socket, which may outlive the body.
struct Sending {
    piece: Vec<u8>,
    _held: Arc<dyn Send + Sync>,
}

impl Pieces {
    /// `held` is dropped once the last byte has been written.
    pub fn new(pieces: Vec<Vec<u8>>, held: impl Send + Sync + 'static) -> Self {
        let bytes_left = pieces.iter().map(|piece| piece.len() as u64).sum();
        Self { pieces: pieces.into_iter(), bytes_left, held: Arc::new(held) }
    }
}

impl Body for Pieces {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.pieces.next().map(|piece| {
            self.bytes_left -= piece.len() as u64;
            Ok(Frame::data(Bytes::from_owner(Sending { piece, _held: Arc::clone(&self.held) })))
        }))
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.bytes_left)
    }
}

impl AsRef<[u8]> for Sending {
    fn as_ref(&self) -> &[u8] {
        &self.piece
    }
}
