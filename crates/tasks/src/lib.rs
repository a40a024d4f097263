//! What each task does before and after the model.
