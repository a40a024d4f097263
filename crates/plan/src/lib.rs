//! Decides whether a program fits, and gives every buffer its place.
