//! Turns a model's configuration into a program.
