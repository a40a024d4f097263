//! Lets a route's function fail with `?`.

use axum::response::{IntoResponse, Response};
use tasks::Dialect;
use wire::ApiError;

/// The error of a route whose errors are the same in both dialects.
pub struct Refusal(pub ApiError);

impl From<ApiError> for Refusal {
    fn from(error: ApiError) -> Self {
        Self(error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        self.0.response(Dialect::Tgi).into_response()
    }
}
